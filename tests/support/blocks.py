"""The block drafters' parity cases, and their loss outside a step."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from safetensors.numpy import load_file

from jaxdraft.config.training import StepSettings
from jaxdraft.drafters.blocks.model import BlockDrafter
from jaxdraft.drafters.config import DRAFT_IDS, EMBEDDING, LM_HEAD
from jaxdraft.drafters.families import family_of
from jaxdraft.drafters.objective import Frozen
from jaxdraft.export.load import load_drafter
from jaxdraft.models.layers import torch_name
from jaxdraft.models.target import read_target_head
from tests.support import parity, unrolls
from tests.support.paths import PARITY

_LOSS_SETTINGS = (
    *("loss_fn", "per_position_loss_weight"),
    *("dflash_decay_gamma", "dpace_alpha", "confidence_head_alpha", "selector_loss_alpha"),
)


def loss_settings(case):
    return {
        name: value for name, value in parity.expected(f"blocks/{case}").items() if name in _LOSS_SETTINGS
    }


def load(case):
    return load_drafter(PARITY / "blocks" / case, parity.TARGET)


def setup(config, weights, settings=None, **options):
    """In chunks of five anchors, so that every row has several, and a last one that is part padding."""
    ends = read_target_head(str(parity.TARGET))
    # speculators trains the output layer of a draft vocabulary.
    head = [LM_HEAD] if config.draft_vocab_size == config.vocab_size else []
    fixed = {name: weights[name] for name in (EMBEDDING, DRAFT_IDS, *head)}
    frozen = Frozen(fixed, ends.final_norm, ends.head[weights[DRAFT_IDS]].T)
    settled = family_of(config).resolve_defaults(StepSettings(target="parity", **settings or {}), config)
    objective = family_of(config).objective(config, settled, unrolls.KERNEL, 1e-5)
    trained = {name: weight for name, weight in weights.items() if name not in fixed}
    return dataclasses.replace(objective, chunk_size=5, **options), *jax.tree.map(
        jnp.asarray, (trained, frozen)
    )


def run(objective, weights, frozen, rows, key=None):
    """The mean gradient, the figures and the totals of a step on these rows."""
    by_step = objective.step_weights(np.ones(objective.steps, int))
    gradients, totals = unrolls.run_for_totals(objective, weights, frozen, rows, by_step, key)
    mean = {name: gradient / int(objective.divisor(totals)) for name, gradient in gradients.items()}
    return mean, objective.figures(totals), totals


def expected_gradients(case):
    folder = PARITY / "blocks" / case
    config, stored = load(case)[0], load_file(folder / "gradients.safetensors")
    names = {
        name: name if name in stored else torch_name(name) for name in BlockDrafter.weight_shapes(config)
    }
    found = {
        name: stored.pop(theirs) for name, theirs in names.items() if name != DRAFT_IDS and theirs in stored
    }
    assert not stored
    return {name: gradient.T if name.endswith(".kernel") else gradient for name, gradient in found.items()}
