"""A block drafter's shape, and how settings give it."""

import dataclasses
from dataclasses import dataclass
from typing import ClassVar

from jaxdraft.config.drafter import HeadSettings
from jaxdraft.config.fields import flag
from jaxdraft.drafters.config import DrafterConfig, new_layer, require_same_shape
from jaxdraft.errors import UserError
from jaxdraft.models.architecture import TargetConfig

_LAYERS, _WINDOW, _MARKOV_RANK = 5, 2048, 256
_EAGLE3_ONLY = ("norm_before_fc", "fc_norm", "norm_before_residual", "norm_output")


@dataclass(frozen=True)
class BlockConfig(DrafterConfig):
    """Slot 0 of a block holds its anchor's token, and the others the mask token."""

    default_block_size: ClassVar[int]
    block_size: int
    mask_token_id: int
    sample_from_anchor: bool  # whether slot 0 guesses too
    causal: tuple[bool, ...]  # one a layer: whether a slot sees only the slots up to itself
    markov_rank: int = 0
    confidence_head: bool = False
    confidence_with_markov: bool = False

    @property
    def first_slot(self) -> int:
        """Guess j comes from the slot this much further on."""
        return 0 if self.sample_from_anchor else 1

    @property
    def guesses(self) -> int:
        return self.block_size - self.first_slot

    @property
    def reach(self) -> int:
        """Every layer reads the same context, so windows do not add up."""
        return max(window or 0 for window in self.windows)

    def facts(self) -> dict[str, str]:
        inside = "causal" if all(self.causal) else "both ways" if not any(self.causal) else "by layer"
        return super().facts() | {
            "Block": f"{self.block_size} slots, which draft {self.guesses} tokens",
            "Attention inside a block": inside,
            "Mask token": str(self.mask_token_id),
            "Markov head": f"rank {self.markov_rank}" if self.markov_rank else "none",
            "Confidence head": "yes" if self.confidence_head else "none",
        }

    def require_exportable(self, format: str) -> None:
        if format == "speculators" and (None, True) in zip(self.windows, self.causal, strict=True):
            raise UserError("The speculators format has no causal layer without a window. Use --format hf.")


@dataclass(frozen=True)
class DFlashConfig(BlockConfig):
    family = "dflash"
    default_block_size = 16


@dataclass(frozen=True)
class DSparkConfig(BlockConfig):
    family = "dspark"
    default_block_size = 8


def new_config(
    kind: type[BlockConfig],
    settings: HeadSettings,
    target: TargetConfig,
    boundaries: tuple[int, ...],
    draft_vocab_size: int,
) -> BlockConfig:
    _refuse_other_shapes(settings)
    dspark, windows = kind is DSparkConfig, _windows(settings)
    rank = dspark * _or_else(settings.markov_rank, _MARKOV_RANK)
    confidence = dspark and settings.enable_confidence_head is not False
    if not dspark and (settings.markov_rank or settings.enable_confidence_head):
        raise UserError("DFlash has no Markov or confidence head. Use --speculator-type dspark for those.")
    if confidence and settings.confidence_head_with_markov and not rank:
        raise UserError("--confidence-head-with-markov needs a --markov-rank above 0.")
    config = kind(
        layer=new_layer(dataclasses.replace(settings, draft_arch="qwen3"), target),
        windows=windows,
        boundaries=boundaries,
        target_hidden_size=target.layer.hidden_size,
        vocab_size=target.vocab_size,
        draft_vocab_size=min(draft_vocab_size, target.vocab_size),
        block_size=settings.block_size or kind.default_block_size,
        mask_token_id=_or_else(settings.mask_token_id, target.vocab_size - 1),
        sample_from_anchor=bool(_or_else(settings.sample_from_anchor, dspark)),
        causal=tuple(bool(window) and not settings.sliding_window_non_causal for window in windows),
        markov_rank=rank,
        confidence_head=confidence,
        confidence_with_markov=confidence and rank > 0 and settings.confidence_head_with_markov is not False,
    )
    require_usable(config, "These settings give a drafter that")
    return config


def require_usable(config: BlockConfig, subject: str) -> None:
    """`subject` begins the error's sentence."""
    if config.guesses < 1:
        raise UserError(f"{subject} has a block of {config.block_size} slot, which holds no guess.")
    if not 0 <= config.mask_token_id < config.vocab_size:
        raise UserError(
            f"{subject} has the mask token {config.mask_token_id}, and the target's ids end at "
            f"{config.vocab_size - 1}."
        )
    if any(window and window < config.block_size for window in config.windows):
        raise UserError(f"{subject} has a sliding window shorter than its block of {config.block_size}.")


def check_pretrained(settings: HeadSettings, config: BlockConfig, source: str) -> None:
    _refuse_other_shapes(settings)
    sliding = [causal for causal, window in zip(config.causal, config.windows, strict=True) if window]
    facts: dict[str, object] = {
        "sliding_window": config.reach,
        "block_size": config.block_size,
        "mask_token_id": config.mask_token_id,
        "sample_from_anchor": config.sample_from_anchor,
        "markov_rank": config.markov_rank,
        "enable_confidence_head": config.confidence_head,
    }
    if sliding:
        facts["sliding_window_non_causal"] = not all(sliding)
    if config.confidence_head:
        facts["confidence_head_with_markov"] = config.confidence_with_markov
    if settings.full_attention_indices:
        facts["full_attention_indices"] = tuple(n for n, window in enumerate(config.windows) if not window)
    require_same_shape(settings, config, facts, source)


def _windows(settings: HeadSettings) -> tuple[int | None, ...]:
    layers, full = settings.num_layers or _LAYERS, settings.full_attention_indices
    if full and max(full) >= layers:
        raise UserError(f"--full-attention-indices names layer {max(full)}, and the last is {layers - 1}.")
    window = _or_else(settings.sliding_window, _WINDOW) or None
    return tuple(None if number in full else window for number in range(layers))


def _refuse_other_shapes(settings: HeadSettings) -> None:
    if settings.draft_arch not in (None, "qwen3"):
        raise UserError(f"A block drafter has Qwen3's layers. Leave --draft-arch {settings.draft_arch} out.")
    if settings.markov_head_type not in (None, "vanilla"):
        raise UserError(f"--markov-head-type {settings.markov_head_type} is not supported: only vanilla is.")
    if given := [flag(name) for name in _EAGLE3_ONLY if getattr(settings, name)]:
        raise UserError(f"{given[0]} shapes an EAGLE-3 drafter. Leave it out for a block drafter.")


def _or_else(given: int | None, default: int) -> int:
    return default if given is None else given
