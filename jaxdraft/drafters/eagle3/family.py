"""How vLLM and SGLang serve an EAGLE-3 drafter, and where they would misread or refuse one.

The settings of an EAGLE-3 step: their defaults, and the objective that they give.

EAGLE-3 as the rest of jaxdraft sees it.
"""

import dataclasses
import json
import math
from collections.abc import Iterator
from typing import Any

from jaxdraft import console
from jaxdraft.config.drafter import BLOCK_SETTINGS
from jaxdraft.config.fields import flag
from jaxdraft.config.training import StepSettings
from jaxdraft.drafters.eagle3.hf import (
    from_engine,
    read_drafter_config,
    sglang_boundaries,
    sglang_ids,
    to_engine,
    torch_source,
)
from jaxdraft.drafters.eagle3.model import (
    Eagle3Config,
    build_drafter,
    check_pretrained,
    new_config,
    new_weights,
    weight_shapes,
)
from jaxdraft.drafters.eagle3.proposer import Eagle3Proposer
from jaxdraft.drafters.eagle3.unroll import Unroll
from jaxdraft.drafters.engines import (
    SGLANG,
    SPECULATORS,
    VLLM,
    Fault,
    Host,
    Serving,
    amplitude_problem,
    common_faults,
    deepseek_amplitude,
    quoted,
    without_taps,
)
from jaxdraft.drafters.family import Family, Resolved
from jaxdraft.models.architecture import TargetConfig
from jaxdraft.ops.attention import Kernel
from jaxdraft.ops.losses import parse_loss


def serving(config: Eagle3Config, target: TargetConfig, drafter: str, draft_tokens: int) -> Serving:
    speculative = json.dumps({"method": "eagle3", "model": drafter, "num_speculative_tokens": draft_tokens})
    flags = {
        VLLM: [f"--speculative-config {quoted(speculative)}"],
        SGLANG: [
            f"--speculative-algorithm EAGLE3 --speculative-draft-model-path {quoted(drafter)}",
            f"--speculative-num-steps {draft_tokens} --speculative-eagle-topk 1 "
            f"--speculative-num-draft-tokens {draft_tokens + 1}",
        ],
    }
    faults = [
        *common_faults(config, target),
        *_boundary_faults(config, target),
        *_layer_faults(config),
        *(_latent_faults(config) if config.layer.latent else _grouped_faults(config)),
    ]
    if not (window := config.windows[0]):
        return Serving(Host(target, config), flags, faults)
    # Its attention does not count the query's own key.
    flags[SGLANG].append(flag := f"--speculative-draft-window-size {window - 1}")
    reminder = f"SGLang does not read a drafter's sliding window, so its command needs {flag}."
    return Serving(Host(target, config), flags, faults, {SGLANG: reminder})


def _boundary_faults(config: Eagle3Config, target: TargetConfig) -> Iterator[Fault]:
    boundaries = config.boundaries
    for problem in without_taps(SGLANG, target):
        yield Fault((SGLANG,), problem)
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


def _layer_faults(config: Eagle3Config) -> Iterator[Fault]:
    layer = config.layer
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


def _grouped_faults(config: Eagle3Config) -> Iterator[Fault]:
    layer = config.layer
    if layer.qk_norm:
        yield Fault((SGLANG,), "refuse a Qwen3-style head. Train with --draft-arch llama.")
    if layer.qkv_bias or layer.output_bias or layer.mlp_bias:
        yield Fault((SGLANG,), "silently drop the head's biases.")
    if len(set(config.windows)) > 1:
        yield Fault((VLLM,), "refuse a head of which only some layers have a sliding window.")
        yield Fault((SGLANG,), "silently give all layers one window, where this head's differ.")


def _latent_faults(config: Eagle3Config) -> Iterator[Fault]:
    rope, both = config.layer.rope, (VLLM, SGLANG)
    if config.norm_before_fc:
        yield Fault(
            both, "not apply norm_before_fc in an MLA head. Train with --no-norm-before-fc --fc-norm."
        )
    if any(config.windows):
        yield Fault(both, "silently ignore an MLA head's sliding window. Train without one.")
    if config.num_layers > 1:
        yield Fault((SGLANG,), "refuse an MLA head of several layers. Train with --num-layers 1.")
    if config.layer.latent and not config.layer.latent.q_lora_rank:
        yield Fault((SGLANG,), "refuse an MLA head without q_lora_rank.")
    if rope.rope_type not in ("default", "yarn"):
        yield Fault(
            both, f"take an MLA head's {rope.rope_type} RoPE scaling for YaRN. Train without scaling."
        )
    elif rope.truncate is False:
        yield Fault(both, "silently ignore YaRN's truncate: false in an MLA head.")
    elif not math.isclose(deepseek_amplitude(rope), rope.amplitude):
        yield Fault(both, amplitude_problem(deepseek_amplitude(rope), rope))
    elif rope.attention_factor == 1 and rope.yarn_gain(rope.mscale_all_dim or 0) != 1:
        yield Fault((VLLM,), "silently leave mscale_all_dim out of the softmax scale: attention_factor is 1.")


def resolve_defaults(settings: Resolved, config: Eagle3Config) -> Resolved:
    unused = [name for name in BLOCK_SETTINGS if getattr(settings, name, None) is not None]
    for name in unused:
        console.note(f"note: {flag(name)} has no effect: it does not concern EAGLE-3.")
    changes: dict[str, Any] = dict.fromkeys(unused)
    changes |= {"loss_fn": settings.loss_fn or "kl_div", "num_draft_tokens": settings.num_draft_tokens or 3}
    return dataclasses.replace(settings, **changes)


def new_objective(config: Eagle3Config, settings: StepSettings, kernel: Kernel, teacher_eps: float) -> Unroll:
    assert settings.loss_fn, "`resolve_defaults` sets it"
    loss, decay = parse_loss(settings.loss_fn), settings.ttt_step_loss_decay
    return Unroll(config, settings.ttt_steps, loss, kernel, settings.total_seq_len, teacher_eps, decay=decay)


EAGLE3 = Family(
    title="EAGLE-3",
    config_type=Eagle3Config,
    whole_vocabulary=False,
    new_config=new_config,
    new_weights=new_weights,
    check_pretrained=check_pretrained,
    weight_shapes=weight_shapes,
    module=build_drafter,
    resolve_defaults=resolve_defaults,
    objective=new_objective,
    proposer_type=Eagle3Proposer,
    to_engine=to_engine,
    read_config=read_drafter_config,
    from_engine=from_engine,
    torch_module=torch_source,
    serving=serving,
)
