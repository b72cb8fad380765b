"""Settings that shape the drafter."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from jaxdraft.config.blocks import BlockSettings
from jaxdraft.config.declare import setting

DEFAULT_DRAFT_VOCAB_SIZE = 32000

Init = Literal["guided", "uniform"]


@dataclass(frozen=True, kw_only=True)
class HeadSettings(BlockSettings):
    """None means "not given": `--from-pretrained` then decides, or else the default in the help."""

    speculator_type: str | None = setting(
        None, help="The drafter's family: eagle3, or the block drafters dflash and dspark. Default: eagle3."
    )
    from_pretrained: str | None = setting(
        None, help="A drafter to start from, with its shape and vocabulary: a folder or a hub name."
    )
    draft_arch: Literal["llama", "qwen3", "mla"] | None = setting(
        None, help="qwen3 normalises queries and keys; mla has the target's latent attention. Default: llama."
    )
    num_layers: int | None = setting(
        None, help="Decoder layers in the drafter. Default: 1, or 5 in a block drafter.", minimum=1
    )
    num_attention_heads: int | None = setting(
        None, help="Query heads. Default: the target's, or fewer so as to divide the hidden size.", minimum=1
    )
    num_key_value_heads: int | None = setting(None, help="Key heads. Default: the target's.", minimum=1)
    head_dim: int | None = setting(
        None,
        help="The size of an attention head. Default: the target's, or 128 on Kimi and DeepSeek.",
        minimum=2,
    )
    intermediate_size: int | None = setting(
        None,
        help="The MLP's width. Default: the target's, or 4 x hidden size if it has only small experts.",
        minimum=1,
    )
    rope_theta: float | None = setting(
        None,
        help="RoPE's base. Setting it drops the target's RoPE scaling. Default: the target's.",
        minimum=2,
    )
    rope_scaling: str | None = setting(
        None,
        help="RoPE scaling as a JSON object, spelled as in config.json. Default: the target's.",
        json=True,
    )
    sliding_window: int | None = setting(
        None,
        help="The most keys that a query sees. 0 is no limit. Default: the target's, if all its layers have "
        "one, or else 0; 2048 in a block drafter.",
        minimum=0,
    )
    full_attention_indices: tuple[int, ...] = setting(
        (), help="The layers, from 0, that have no window. For EAGLE-3, all or none.", minimum=0
    )
    norm_before_fc: bool | None = setting(None, help="Normalise the joined states before fc. Default: off.")
    fc_norm: bool | None = setting(
        None, help="Normalise each boundary's state before fc. Default: on, unless --norm-before-fc is."
    )
    norm_before_residual: bool | None = setting(
        None, help="Take the first layer's residual after its norm. Default: off."
    )
    norm_output: bool | None = setting(
        None, help="Feed the next draft step the normalised state. Default: on."
    )
    draft_vocab_size: int | None = setting(
        None,
        help="How many of the commonest tokens the drafter can draft. "
        f"Default: a dump's own vocabulary, or else {DEFAULT_DRAFT_VOCAB_SIZE}; all in a block drafter.",
        minimum=1,
    )
    d2t_path: Path | None = setting(None, help="A draft vocabulary, as offsets from draft to target ids.")
    t2d_path: Path | None = setting(None, help="A draft vocabulary, as a mask over the target's.")
    train_lm_head: bool = setting(False, help="Let the output layer learn. It starts as the target's.")
    init: Init = setting(
        "guided",
        help="A new drafter's weights: guided starts it reading the newest token; uniform is PyTorch's.",
    )
