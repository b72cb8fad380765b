"""EAGLE-3 as the rest of jaxdraft sees it: its settings, and how vLLM and SGLang serve it."""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any

from jaxdraft import console
from jaxdraft.config.drafter import BLOCK_SETTINGS, HeadSettings
from jaxdraft.config.fields import flag
from jaxdraft.config.training import StepSettings
from jaxdraft.data.dataset import Example
from jaxdraft.drafters.config import DrafterConfig, HostWeights, adapted_shape, new_shape
from jaxdraft.drafters.eagle3.copying import copying_weights
from jaxdraft.drafters.eagle3.hf import Eagle3Adapter, sglang_boundaries, sglang_ids
from jaxdraft.drafters.eagle3.llama_cpp import RULES
from jaxdraft.drafters.eagle3.model import NORM_FLAGS, Drafter, Eagle3Config
from jaxdraft.drafters.eagle3.proposer import Eagle3Proposer
from jaxdraft.drafters.eagle3.unroll import Unroll
from jaxdraft.drafters.engines import SGLANG, SPECULATORS, VLLM, Fault, Serving, yarn_mismatch
from jaxdraft.drafters.family import Family, Resolved
from jaxdraft.errors import UserError
from jaxdraft.models.architecture import TargetConfig
from jaxdraft.ops.attention import Kernel
from jaxdraft.ops.losses import parse_loss


class Eagle3Family(Family[Eagle3Config]):
    llama_cpp = RULES

    def new_config(
        self, settings: HeadSettings, target: TargetConfig, boundaries: tuple[int, ...], draft_vocab_size: int
    ) -> Eagle3Config:
        layers = settings.num_layers or 1
        window = _window(settings, layers)
        if window is None and settings.draft_arch != "mla":  # Engines give an MLA drafter no window.
            window = target.shared_window
        return Eagle3Config(
            **new_shape(settings, target, draft_vocab_size),
            windows=(window or None,) * layers,
            boundaries=boundaries,
            norm_before_fc=bool(settings.norm_before_fc),
            fc_norm=not settings.norm_before_fc if settings.fc_norm is None else settings.fc_norm,
            norm_before_residual=bool(settings.norm_before_residual),
            norm_output=settings.norm_output is not False,
        )

    def config_from(self, settings: HeadSettings, start: DrafterConfig, source: str) -> Eagle3Config:
        assert isinstance(start, Eagle3Config)
        given = dataclasses.replace(settings, sliding_window=_window(settings, start.num_layers))
        shaping = {name: start.norm_flags[name] for name in ("norm_before_fc", "fc_norm")}
        norms = {name: value for name in NORM_FLAGS if (value := getattr(settings, name)) is not None}
        return dataclasses.replace(start, **adapted_shape(given, start, shaping, source), **norms)

    def resolve_defaults(self, settings: Resolved, config: Eagle3Config) -> Resolved:
        unused = [name for name in BLOCK_SETTINGS if getattr(settings, name, None) is not None]
        for name in unused:
            console.note(f"note: {flag(name)} has no effect: it does not concern EAGLE-3.")
        changes: dict[str, Any] = dict.fromkeys(unused)
        changes |= {
            "loss_fn": settings.loss_fn or "kl_div",
            "num_draft_tokens": settings.num_draft_tokens or 3,
        }
        return dataclasses.replace(settings, **changes)

    def fitted_weights(
        self, config: Eagle3Config, weights: HostWeights, examples: Iterable[Example], seed: int
    ) -> HostWeights:
        return copying_weights(config, weights, examples, seed)

    def objective(self, config: Eagle3Config, settings: StepSettings, kernel: Kernel, eps: float) -> Unroll:
        assert settings.loss_fn, "`resolve_defaults` sets it"
        loss, decay = parse_loss(settings.loss_fn), settings.ttt_step_loss_decay
        return Unroll(config, settings.ttt_steps, loss, kernel, settings.total_seq_len, eps, decay=decay)

    def serving(self, config: Eagle3Config, target: TargetConfig, drafter: str, draft_tokens: int) -> Serving:
        serving = Serving.of(config, target, drafter, draft_tokens)
        serving.flags[SGLANG].append(
            f"--speculative-num-steps {draft_tokens} --speculative-eagle-topk 1 "
            f"--speculative-num-draft-tokens {draft_tokens + 1}"
        )
        if window := config.windows[0]:
            # Its attention does not count the query's own key.
            serving.flags[SGLANG].append(needed := f"--speculative-draft-window-size {window - 1}")
            reminder = f"SGLang does not read a drafter's sliding window, so its command needs {needed}."
            serving.reminders[SGLANG] = reminder
        serving.faults += _faults(config, target)
        return serving


EAGLE3 = Eagle3Family(Eagle3Config, Drafter, Eagle3Proposer, Eagle3Adapter(), whole_vocabulary=False)


def _window(settings: HeadSettings, layers: int) -> int | None:
    if not settings.full_attention_indices:
        return settings.sliding_window
    if set(settings.full_attention_indices) != set(range(layers)):
        raise UserError("--full-attention-indices must name every layer: engines give all layers one window.")
    return 0


def _faults(config: Eagle3Config, target: TargetConfig) -> Iterator[Fault]:
    boundaries, layer = config.boundaries, config.layer
    if (tapped := sglang_boundaries(sglang_ids(boundaries, target), target)) != boundaries:
        yield Fault(
            (SGLANG,),
            f"silently tap boundaries {list(tapped)} for {list(boundaries)}: on this target no layer ids "
            "mean a first boundary of 1. Start --target-layer-ids at 2.",
        )
    if len(boundaries) * config.target_hidden_size == config.layer.hidden_size:
        yield Fault(
            (SGLANG,), "silently skip fc, whose input is as wide as its output. Give more --target-layer-ids."
        )
    if config.norm_before_residual:
        yield Fault((SGLANG,), "silently ignore norm_before_residual. Train with --no-norm-before-residual.")
    if config.norm_before_fc and config.fc_norm:
        yield Fault((SPECULATORS,), "refuse norm_before_fc together with fc_norm. Train with one of them.")
    if layer.hidden_size % layer.num_heads and not layer.qk_norm:
        yield Fault(
            (VLLM, SGLANG, SPECULATORS),
            f"refuse {layer.num_heads} attention heads: transformers wants a number that divides the "
            f"hidden size, {layer.hidden_size}. Choose one with --num-attention-heads.",
        )
    yield from _latent_faults(config) if layer.latent else _grouped_faults(config)


def _grouped_faults(config: Eagle3Config) -> Iterator[Fault]:
    layer = config.layer
    if layer.qk_norm:
        yield Fault((SGLANG,), "refuse a Qwen3-style drafter. Train with --draft-arch llama.")
    if layer.qkv_bias or layer.output_bias or layer.mlp_bias:
        yield Fault((SGLANG,), "silently drop the drafter's biases.")
    if len(set(config.windows)) > 1:
        yield Fault((VLLM,), "refuse a drafter of which only some layers have a sliding window.")
        yield Fault((SGLANG,), "silently give all layers one window, where this drafter's differ.")


def _latent_faults(config: Eagle3Config) -> Iterator[Fault]:
    rope, both = config.layer.rope, (VLLM, SGLANG)
    if config.norm_before_fc:
        yield Fault(
            both, "not apply norm_before_fc in an MLA drafter. Train with --no-norm-before-fc --fc-norm."
        )
    if any(config.windows):
        yield Fault(both, "silently ignore an MLA drafter's sliding window. Train without one.")
    if config.num_layers > 1:
        yield Fault((SGLANG,), "refuse an MLA drafter of several layers. Train with --num-layers 1.")
    if config.layer.latent and not config.layer.latent.q_lora_rank:
        yield Fault((SGLANG,), "refuse an MLA drafter without q_lora_rank.")
    if rope.rope_type not in ("default", "yarn"):
        yield Fault(
            both, f"take an MLA drafter's {rope.rope_type} RoPE scaling for YaRN. Train without scaling."
        )
    elif rope.truncate is False:
        yield Fault(both, "silently ignore YaRN's truncate: false in an MLA drafter.")
    elif mismatch := yarn_mismatch(rope, as_deepseek=True):
        yield Fault(both, mismatch)
    elif rope.attention_factor == 1 and rope.yarn_gain(rope.mscale_all_dim or 0) != 1:
        yield Fault((VLLM,), "silently leave mscale_all_dim out of the softmax scale: attention_factor is 1.")
