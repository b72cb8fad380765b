"""Random block drafters, for the parity target unless a test changes them."""

import dataclasses

import numpy as np

from jaxdraft.drafters.blocks.model import BlockDrafter, DFlash2Config, DFlashConfig, DSparkConfig
from jaxdraft.drafters.config import DRAFT_IDS
from tests.support.heads import TARGET, random_arrays

DSPARK = {
    "sample_from_anchor": True,
    "markov_rank": 12,
    "confidence_head": True,
    "confidence_with_markov": True,
}
DFLASH2 = {"conv_kernel_size": 2, "conv_group_size": 8, "selector_rank": 12, "selector_top_k": 4}


def dflash(target=TARGET, kind=DFlashConfig, **changes):
    """`changes` are fields of the drafter's config, or of its layer's."""
    in_layer = {name: changes.pop(name) for name in list(changes) if hasattr(target.layer, name)}
    layer, tokens = dataclasses.replace(target.layer, qk_norm=True, **in_layer), target.vocab_size
    sizes = target.layer.hidden_size, tokens, tokens
    plain = kind(layer, (None, None), (2, 4, 5), *sizes, 4, tokens - 3, False, (False, False))
    return dataclasses.replace(plain, **changes)


def dspark(target=TARGET, **changes):
    return dflash(target, DSparkConfig, **DSPARK | changes)


def dflash2(target=TARGET, **changes):
    return dflash(target, DFlash2Config, **DFLASH2 | changes)


def random_weights(config):
    ids = np.random.default_rng(0).permutation(config.vocab_size)[: config.draft_vocab_size]
    return random_arrays(BlockDrafter.weight_shapes(config)) | {DRAFT_IDS: np.sort(ids).astype(np.int32)}
