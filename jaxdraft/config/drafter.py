"""Settings that shape the drafter. None means "not given": `--from-pretrained` or the family decides."""

from dataclasses import fields
from pathlib import Path
from typing import Literal

from jaxdraft.config.fields import Settings, setting

DEFAULT_DRAFT_VOCAB_SIZE = 32000

Init = Literal["guided", "uniform"]


class BlockSettings(Settings, title="Block drafters"):
    block_size: int | None = setting(
        None, help="Slots in a block. Default: 16 for DFlash, or else 8.", minimum=1
    )
    mask_token_id: int | None = setting(
        None, help="The token in a block's unknown slots. Default: the embedding's last row.", minimum=0
    )
    sample_from_anchor: bool | None = setting(
        None, help="Let a block's first slot draft a token too. Default: on only for DSpark."
    )
    sliding_window_non_causal: bool | None = setting(
        None,
        help="In layers with a window, let a slot see the later slots of its block. "
        "Default: on only for DFlash2.",
    )
    markov_rank: int | None = setting(
        None, help="The rank of DSpark's Markov head; 0 leaves it out. Default: 256.", minimum=0
    )
    markov_head_type: str | None = setting(None, help="Only vanilla is supported.")
    enable_confidence_head: bool | None = setting(
        None, help="Give DSpark a head that predicts each draft token's acceptance. Default: on."
    )
    confidence_head_with_markov: bool | None = setting(
        None, help="Let that head read the previous token too. Default: on, if there is a Markov head."
    )
    conv_kernel_size: int | None = setting(
        None, help="The slots that a convolution of DFlash2 mixes. Default: 2.", minimum=1
    )
    conv_group_size: int | None = setting(
        None, help="The channels whose kernels move together. Default: 16.", minimum=1
    )
    selector_rank: int | None = setting(None, help="The rank of DFlash2's selector. Default: 256.", minimum=1)
    selector_top_k: int | None = setting(
        None, help="The likeliest tokens of a slot, among which the selector chooses. Default: 16.", minimum=1
    )


class BlockLossSettings(Settings, title="Block drafters"):
    max_anchors: int | None = setting(
        None,
        help="Anchors to train on for each row. An epoch's anchors are spread evenly over its supervised "
        "tokens, so a row that has more of those gets more. Default: 512.",
        minimum=1,
    )
    per_position_loss_weight: Literal["fixed-exp-decay", "dpace"] | None = setting(
        None, help="Weights of a block's draft tokens. Default: dpace for DFlash with ce, or else the decay."
    )
    dflash_decay_gamma: float | None = setting(
        None, help="Under the decay, draft token j has the weight exp(-j / this). Default: 4.", minimum=0.001
    )
    dpace_alpha: float | None = setting(
        None, help="D-PACE's floor on an acceptance probability. Default: 0.5.", minimum=0, maximum=1
    )
    confidence_head_alpha: float | None = setting(
        None, help="The weight of the confidence head's loss. Default: 1.", minimum=0
    )
    selector_loss_alpha: float | None = setting(
        None, help="The weight of the selector's loss. Default: 1.", minimum=0
    )


BLOCK_SETTINGS = tuple(field.name for kind in (BlockSettings, BlockLossSettings) for field in fields(kind))


class HeadSettings(BlockSettings, title="Drafter architecture"):
    speculator_type: str | None = setting(
        None,
        help="The drafter's family: eagle3, or the block drafters dflash, dspark and dflash2. "
        "Default: eagle3.",
    )
    from_pretrained: str | None = setting(
        None,
        help="A drafter to start from: a folder or a hub name. Its tensors keep their shapes, but flags may "
        "change its RoPE, window and block size, and extend its vocabulary.",
    )
    llama_cpp: bool = setting(
        False,
        help="Shape a new drafter for llama.cpp, and refuse any that it would misread.",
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
    norm_before_fc: bool | None = setting(None, help="Normalise concatenated states before fc. Default: off.")
    fc_norm: bool | None = setting(
        None, help="Normalise each tapped layer's state before fc. Default: on, unless --norm-before-fc is."
    )
    norm_before_residual: bool | None = setting(
        None, help="Take the first layer's residual after its norm. Default: off."
    )
    norm_output: bool | None = setting(
        None, help="Feed the next draft step the normalised state. Default: on."
    )
    draft_vocab_size: int | None = setting(
        None,
        help="How many of the commonest tokens the drafter can draft. More extend a starting drafter's. "
        f"Default: a dump's own vocabulary, or else {DEFAULT_DRAFT_VOCAB_SIZE}; all in a block drafter.",
        minimum=1,
    )
    d2t_path: Path | None = setting(None, help="A draft vocabulary, as offsets from draft to target ids.")
    t2d_path: Path | None = setting(None, help="A draft vocabulary, as a mask over the target's.")
    train_lm_head: bool | None = setting(
        None,
        help="Let the output layer learn. It starts as the target's. Default: only if a starting drafter's "
        "vocabulary is extended.",
    )
    init: Init = setting(
        "guided",
        help="A new drafter's weights: guided starts it reading the newest token; uniform is PyTorch's.",
    )
