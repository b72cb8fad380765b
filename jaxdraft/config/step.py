"""Settings of the unrolled step, which training and evaluation share."""

from dataclasses import dataclass
from typing import Literal

from jaxdraft.config.blocks import BlockLossSettings
from jaxdraft.config.common import TargetSettings
from jaxdraft.config.declare import Custom, Settings, setting

DEFAULT_TTT_STEPS, DEFAULT_TTT_KEEP = 3, 0.7


@dataclass(frozen=True, kw_only=True)
class RowSettings(Settings):
    total_seq_len: int = setting(8192, help="Tokens in a row.", aliases=("max_seq_len",), minimum=2)
    batch_size: int | None = setting(
        None, help="The most samples in a row. A cap leaves rows part empty, so there is none.", minimum=1
    )
    ttt_steps: int = setting(
        DEFAULT_TTT_STEPS, help="Draft steps to unroll in training (TTT is training-time test).", minimum=1
    )


@dataclass(frozen=True, kw_only=True)
class StepSettings(BlockLossSettings, RowSettings, TargetSettings):
    ttt_step_loss_decay: float = setting(
        1.0, help="Draft step k's loss is weighted by this to the power k.", minimum=0
    )
    loss_fn: str | Custom | None = setting(
        None,
        help="The loss between the target's and the drafter's distributions: kl_div, rkl, jsd, ce, tv, nla, "
        """lk_hybrid, or a weighted sum such as '{"ce": 0.1, "tv": 0.9}'. """
        "Default: kl_div, or ce for DFlash.",
        json=True,
    )
    num_draft_tokens: int | None = setting(
        None,
        help="Tokens in a draft, when measuring acceptance. Default: 3, or all that a block drafts.",
        minimum=1,
    )
    chunk_size: int | None = setting(
        None, help="Anchors taken at once. Default: what wastes least and fits in memory.", minimum=1
    )
    attention: Literal["auto", "xla", "pallas"] = setting(
        "auto", help="The attention kernel. On a GPU, auto checks and times both and takes the faster."
    )
    prefetch_gib: float = setting(
        4.0, help="Host memory for rows that are read ahead. One row for each card always is.", minimum=0
    )


@dataclass(frozen=True, kw_only=True)
class ShortcutSettings(Settings):
    """None means "not given": a resumed run then keeps its own, and a new one takes the help's default."""

    ttt_keep: float | None = setting(
        None,
        help="The share of positions that go on from one draft step to the next in training, first those "
        "where an engine would still be drafting. It grows by itself when those do not fit. 1 trains on all. "
        f"Default: {DEFAULT_TTT_KEEP}.",
        minimum=0.001,
        maximum=1,
    )
    matmul_dtype: Literal["auto", "bfloat16", "fp8"] | None = setting(
        None, help="The type in which training multiplies by the weights. Default: auto, which is --dtype."
    )
    reduce_dtype: Literal["auto", "bfloat16", "float32"] | None = setting(
        None, help="The type in which cards exchange gradients. Default: auto, which is --dtype."
    )
