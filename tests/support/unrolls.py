"""The unroll on the parity target, outside a step."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from jaxdraft.drafters.config import DRAFT_IDS, EMBEDDING, cast_weights
from jaxdraft.drafters.eagle3.unroll import Unroll
from jaxdraft.drafters.objective import Frozen
from jaxdraft.models.target import read_target_head
from jaxdraft.ops.blockwise import Blockwise
from jaxdraft.ops.losses import parse_loss
from jaxdraft.ops.slices import zeros_like
from tests.support import parity

# Small enough that every row has several chunks and blocks, and that none divides it.
KERNEL, CHUNK, ROW = Blockwise(8, 16), 12, 82


def setup(config, weights, steps, **options):
    ends = read_target_head(str(parity.TARGET))
    fixed = {name: weights[name] for name in (EMBEDDING, DRAFT_IDS)}
    frozen = Frozen(fixed, ends.final_norm, ends.head[weights[DRAFT_IDS]].T)
    unroll = Unroll(config, steps, parse_loss(options.pop("loss", "kl_div")), KERNEL, CHUNK, 1e-5, **options)
    trained = {name: weight for name, weight in weights.items() if name not in fixed}
    return unroll, *jax.tree.map(jnp.asarray, (trained, frozen))


@functools.cache
def compiled(unroll, dtype):
    """A row's gradient, through the same changes of form as in a step."""

    def gradients(weights, frozen, row, by_step, key):
        folded, unfold = jax.vjp(unroll.fold, weights)
        operands = unroll.split(cast_weights(folded, dtype))
        multiplied = unroll.multiplied(operands)
        sums, totals = unroll.gradients(multiplied, frozen, row, by_step, zeros_like(operands), key)
        return unfold(unroll.join(sums))[0], totals

    return jax.jit(gradients)


def run_for_totals(unroll, weights, frozen, rows, by_step, key=None):
    key, function = jax.random.key(0) if key is None else key, compiled(unroll, frozen.teacher_head.dtype)
    results = jax.device_get([function(weights, frozen, row, by_step, key) for row in rows])
    return jax.tree.map(lambda *parts: sum(parts), *results)


def run(*arguments):
    gradients, totals = run_for_totals(*arguments)
    return totals.loss, totals.targets, gradients


def assert_close(found, wanted, tolerance=1e-5):
    assert found.keys() == wanted.keys()
    for name, value in wanted.items():
        assert np.linalg.norm(found[name] - value) <= tolerance * np.linalg.norm(value), name
