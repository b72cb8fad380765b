"""The block drafters as the rest of jaxdraft sees them: their settings, and how engines serve them."""

import dataclasses
import math
from collections.abc import Iterable, Iterator
from typing import Any, ClassVar, TypeVar

from jaxdraft import console
from jaxdraft.config.drafter import HeadSettings
from jaxdraft.config.fields import flag
from jaxdraft.config.training import DEFAULT_TTT_STEPS, StepSettings
from jaxdraft.data.dataset import Example
from jaxdraft.drafters.blocks.hf import BlockAdapter
from jaxdraft.drafters.blocks.llama_cpp import RULES
from jaxdraft.drafters.blocks.model import (
    DFLASH2_SIZES,
    BlockConfig,
    BlockDrafter,
    DFlash2Config,
    DFlashConfig,
    DSparkConfig,
)
from jaxdraft.drafters.blocks.nearby import nearby_weights
from jaxdraft.drafters.blocks.objective import BlockLoss
from jaxdraft.drafters.blocks.proposer import BlockProposer
from jaxdraft.drafters.config import DrafterConfig, HostWeights, adapted_shape, new_shape, windows_of
from jaxdraft.drafters.engines import NEVER_IN_SGLANG, OLD_VLLM, SGLANG, SPECULATORS, VLLM, Fault, Serving
from jaxdraft.drafters.family import Family, Resolved
from jaxdraft.errors import UserError
from jaxdraft.models.architecture import TargetConfig
from jaxdraft.ops.attention import Kernel
from jaxdraft.ops.losses import parse_loss

Value = TypeVar("Value")

_LAYERS, _WINDOW, _MARKOV_RANK = 5, 2048, 256
_EAGLE3_ONLY = ("norm_before_fc", "fc_norm", "norm_before_residual", "norm_output")
_SLOTS = ("block_size", "mask_token_id", "sample_from_anchor")
_DEFAULTS = {"max_anchors": 512, "dflash_decay_gamma": 4.0, "dpace_alpha": 0.5, "confidence_head_alpha": 1.0}

# SGLang taps a target for these families by other code than for EAGLE-3. It has none for these.
_UNTAPPED_IN_SGLANG = (
    *NEVER_IN_SGLANG,
    *("Apertus", "ExaoneMoe", "Gemma3", "Glm4Moe", "LongcatFlash", "MiniMaxM2", "Qwen2", "Qwen2Moe"),
    *(f"{name}ForConditionalGeneration" for name in ("Gemma3", "Llama4", "Qwen2_5_VL")),
)
_TAPPED_ONLY_FOR_DSPARK = ("DeepseekV4", "KimiLinear")


class BlockFamily(Family[BlockConfig]):
    both_ways: ClassVar[bool] = False  # whether by default a slot sees the later ones in spite of a window
    defaults: ClassVar[dict[str, float]] = _DEFAULTS
    sizes: ClassVar[tuple[str, ...]] = ()  # the settings that are fields of this family's config alone
    llama_cpp = RULES

    def new_config(
        self, settings: HeadSettings, target: TargetConfig, boundaries: tuple[int, ...], draft_vocab_size: int
    ) -> BlockConfig:
        _refuse_other_shapes(settings)
        dspark, window = self.config_type is DSparkConfig, _or_else(settings.sliding_window, _WINDOW)
        windows = windows_of(settings.num_layers or _LAYERS, window, settings.full_attention_indices)
        rank = dspark * _or_else(settings.markov_rank, _MARKOV_RANK)
        confidence = dspark and settings.enable_confidence_head is not False
        if not dspark and (settings.markov_rank or settings.enable_confidence_head):
            raise UserError(
                f"{self.title} has no Markov or confidence head. Use --speculator-type dspark for those."
            )
        if confidence and settings.confidence_head_with_markov and not rank:
            raise UserError("--confidence-head-with-markov needs a --markov-rank above 0.")
        with_markov = confidence and rank > 0 and settings.confidence_head_with_markov is not False
        config = self.config_type(
            **new_shape(dataclasses.replace(settings, draft_arch="qwen3"), target, draft_vocab_size),
            windows=windows,
            boundaries=boundaries,
            block_size=settings.block_size or self.config_type.default_block_size,
            mask_token_id=_or_else(settings.mask_token_id, target.vocab_size - 1),
            sample_from_anchor=_or_else(settings.sample_from_anchor, dspark),
            causal=_causal(windows, _or_else(settings.sliding_window_non_causal, self.both_ways)),
            markov_rank=rank,
            confidence_head=confidence,
            confidence_with_markov=with_markov,
            **self._given_sizes(settings),
        )
        config.require_usable("These settings give a drafter that")
        return config

    def config_from(self, settings: HeadSettings, start: DrafterConfig, source: str) -> BlockConfig:
        assert isinstance(start, BlockConfig)
        _refuse_other_shapes(settings)
        heads: dict[str, object] = {
            "markov_rank": start.markov_rank,
            "enable_confidence_head": start.confidence_head,
        }
        if start.confidence_head:
            heads["confidence_head_with_markov"] = start.confidence_with_markov
        fixed = vars(start).keys() - {"selector_top_k"}  # No tensor's shape depends on that.
        heads |= {name: vars(start)[name] for name in self.sizes if name in fixed}
        fields = vars(start) | adapted_shape(settings, start, heads, source) | self._given_sizes(settings)
        fields |= {name: value for name in _SLOTS if (value := getattr(settings, name)) is not None}
        # A config.json can say that all layers are alike, or that those with a window are causal.
        reversed_by_flag = any(fields["windows"]) and settings.sliding_window_non_causal == start.causal[0]
        if len(set(start.causal)) > 1 or reversed_by_flag:
            fields["causal"] = _causal(fields["windows"], settings.sliding_window_non_causal)
        config = self.config_type(**fields)
        config.require_usable(f"With these settings, {source}")
        return config

    def resolve_defaults(self, settings: Resolved, config: BlockConfig) -> Resolved:
        """A block's draft tokens stand for the unroll's steps, in cutting rows and in counting targets."""
        dflash = isinstance(config, DFlashConfig)
        loss = settings.loss_fn or ("ce" if dflash else "kl_div")
        only_ce = parse_loss(loss) == (("ce", 1),)
        weighting = settings.per_position_loss_weight or (
            "dpace" if dflash and only_ce else "fixed-exp-decay"
        )
        if weighting == "dpace" and not only_ce:
            raise UserError(
                "--per-position-loss-weight dpace takes its weights from --loss-fn ce. Give that too."
            )
        if settings.total_seq_len < config.block_size:
            raise UserError(
                f"--total-seq-len must be at least the block's size, which is {config.block_size}."
            )
        if getattr(settings, "train_lm_head", False) and config.draft_vocab_size == config.vocab_size:
            console.warn(
                "SGLang and speculators would silently replace the output layer that --train-lm-head trains "
                "with the target's. Serve this drafter with vLLM, or give --no-train-lm-head."
            )
        unroll = {"ttt_steps": config.draft_tokens, "ttt_step_loss_decay": 1, "ttt_keep": 1}
        for name, default in (unroll | {"ttt_steps": DEFAULT_TTT_STEPS}).items():
            if getattr(settings, name, None) not in (None, default, unroll[name]):
                console.note(f"note: {flag(name)} has no effect: a block drafter is not unrolled.")
        changes: dict[str, Any] = {n: v for n, v in self.defaults.items() if getattr(settings, n) is None}
        for name in (*DFlash2Family.sizes, *DFlash2Family.defaults):
            if name not in (*self.sizes, *self.defaults) and getattr(settings, name, None) is not None:
                console.note(f"note: {flag(name)} has no effect without --speculator-type dflash2.")
                changes[name] = None
        changes |= unroll | {
            "loss_fn": loss,
            "per_position_loss_weight": weighting,
            "num_draft_tokens": _draft_tokens(settings.num_draft_tokens, config),
        }
        return dataclasses.replace(settings, **{n: v for n, v in changes.items() if hasattr(settings, n)})

    def fitted_weights(
        self, config: BlockConfig, weights: HostWeights, examples: Iterable[Example], seed: int
    ) -> HostWeights:
        return nearby_weights(config, weights, examples)

    def objective(self, config: BlockConfig, settings: StepSettings, kernel: Kernel, eps: float) -> BlockLoss:
        assert settings.loss_fn and settings.dflash_decay_gamma and settings.max_anchors, "unresolved"
        return BlockLoss(
            config,
            config.draft_tokens,
            parse_loss(settings.loss_fn),
            kernel,
            settings.total_seq_len,
            eps,
            decay=math.exp(-1 / settings.dflash_decay_gamma),
            dpace_alpha=settings.dpace_alpha if settings.per_position_loss_weight == "dpace" else None,
            confidence_alpha=settings.confidence_head_alpha or 0.0,
            selector_alpha=settings.selector_loss_alpha or 0.0,
            max_anchors=settings.max_anchors,
        )

    def serving(self, config: BlockConfig, target: TargetConfig, drafter: str, draft_tokens: int) -> Serving:
        """With the whole block, whatever `draft_tokens` is: a slot may depend on the later ones."""
        dspark = isinstance(config, DSparkConfig)
        untapped = _UNTAPPED_IN_SGLANG + (() if dspark else _TAPPED_ONLY_FOR_DSPARK)
        serving = Serving.of(config, target, drafter, config.draft_tokens, untapped)
        serving.flags[SGLANG].append(f"--speculative-num-draft-tokens {config.draft_tokens + 1}")
        serving.faults += [Fault((SGLANG,), problem) for problem in _problems_in_sglang(config, target)]
        if not dspark:
            serving.faults += _dflash_faults(config)
            return serving
        if not config.sample_from_anchor:  # It takes the config's block_size for the number of draft tokens.
            serving.flags[SGLANG].append(f"--speculative-dspark-block-size {config.draft_tokens}")
        return dataclasses.replace(serving, sglang_formats=("hf", "speculators"))

    def _given_sizes(self, settings: HeadSettings) -> dict[str, Any]:
        return {name: size for name in self.sizes if (size := getattr(settings, name))}


class DFlash2Family(BlockFamily):
    both_ways = True
    defaults = _DEFAULTS | {"selector_loss_alpha": 1.0}
    sizes = DFLASH2_SIZES

    def starts_from(self, start: DrafterConfig) -> bool:
        """Its additions to DFlash begin by changing nothing."""
        return isinstance(start, DFlashConfig | DFlash2Config)


DFLASH, DSPARK, DFLASH2 = (
    family(kind, BlockDrafter, BlockProposer, BlockAdapter(kind), whole_vocabulary=True)
    for family, kind in (
        (BlockFamily, DFlashConfig),
        (BlockFamily, DSparkConfig),
        (DFlash2Family, DFlash2Config),
    )
)


def _causal(windows: tuple[int | None, ...], both_ways: bool | None) -> tuple[bool, ...]:
    return tuple(bool(window) and not both_ways for window in windows)


def _refuse_other_shapes(settings: HeadSettings) -> None:
    if settings.draft_arch not in (None, "qwen3"):
        raise UserError(f"A block drafter has Qwen3's layers. Leave --draft-arch {settings.draft_arch} out.")
    if settings.markov_head_type not in (None, "vanilla"):
        raise UserError(f"--markov-head-type {settings.markov_head_type} is not supported: only vanilla is.")
    if given := [flag(name) for name in _EAGLE3_ONLY if getattr(settings, name)]:
        raise UserError(f"{given[0]} shapes an EAGLE-3 drafter. Leave it out for a block drafter.")


def _or_else(given: Value | None, default: Value) -> Value:
    return default if given is None else given


def _problems_in_sglang(config: BlockConfig, target: TargetConfig) -> Iterator[str]:
    if config.boundaries[0] == 0:
        yield "refuse boundary 0 for a block drafter. Start --target-layer-ids at 1 or more."
    if config.draft_vocab_size < config.vocab_size:
        yield (
            "not serve a draft vocabulary: it gives a block drafter the target's output layer. "
            f"Train with --draft-vocab-size {config.vocab_size}."
        )
    if config.layer.hidden_size != config.target_hidden_size:
        yield "refuse a drafter whose hidden size is not the target's."
    if isinstance(config, DSparkConfig) and not config.markov_rank:
        yield "refuse DSpark without a Markov head. Train with a --markov-rank above 0."
    if isinstance(config, DSparkConfig) and target.model_type.startswith("gemma4"):
        yield "silently scale the embedding, as Gemma 4 does. Training and vLLM take it as it is stored."
    if isinstance(config, DFlash2Config) and config.selector_top_k.bit_count() > 1:
        yield "crash on a --selector-top-k that is no power of two."


def _dflash_faults(config: BlockConfig) -> Iterator[Fault]:
    if config.sample_from_anchor:
        yield Fault(
            (SGLANG,),
            "take DFlash's draft tokens from the wrong slot. Train with --no-sample-from-anchor, or with "
            "--speculator-type dspark.",
        )
        yield Fault((OLD_VLLM,), "refuse DFlash with --sample-from-anchor.")
    if isinstance(config, DFlash2Config) and config.draft_vocab_size < config.vocab_size:
        yield Fault(
            (VLLM, SPECULATORS),
            f"not follow DFlash2's draft vocabulary. Train with --draft-vocab-size {config.vocab_size}.",
        )
    if len(set(config.causal)) > 1:
        yield Fault(
            (VLLM,),
            "silently make the layers without a window causal too. Export with --format hf.",
            ("speculators",),
        )


def _draft_tokens(given: int | None, config: BlockConfig) -> int:
    if given is None:
        return config.draft_tokens
    if given > config.draft_tokens:
        raise UserError(
            f"--num-draft-tokens is {given}, and this drafter's block drafts {config.draft_tokens}."
        )
    if given < config.draft_tokens and not all(config.causal):
        console.warn(
            f"this drafter's slots see the later ones, so it drafts otherwise with {given} tokens than with "
            f"the {config.draft_tokens} that it trains on. Decoding takes the shorter block, as an engine "
            "would; a prediction from features takes the whole one."
        )
    return given
