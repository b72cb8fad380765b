import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxdraft.drafters.blocks.model import BlockDrafter
from jaxdraft.drafters.blocks.objective import _supervised_ahead, draw_anchors
from jaxdraft.ops.fused import Fused, Tile, Tiles
from tests.support import blocks, parity
from tests.support.unrolls import ROW, assert_close

CASES = [
    *("dflash", "dflash-dpace", "dspark", "dspark-bonus-anchor"),
    *("dspark-dpace-yarn", "dspark-draft-vocab", "dspark-speculators-default"),
    *("dflash2", "dflash2-speculators-default"),
]
QUICK = ("dflash-dpace", "dspark", "dflash2")
AGAINST_THE_ENGINES = {
    "dspark-window": {"window_slides": False},
    "dflash-speculators-default": {"stops_at_gaps": False},
}


@pytest.mark.parametrize(
    "case",
    [c if c in QUICK else pytest.param(c, marks=pytest.mark.slow) for c in (*CASES, *AGAINST_THE_ENGINES)],
)
def test_losses_and_gradients_match_speculators(case):
    expected, options = parity.expected(f"blocks/{case}"), AGAINST_THE_ENGINES.get(case, {})
    objective, weights, frozen = blocks.setup(*blocks.load(case), blocks.loss_settings(case), **options)
    rows = parity.packed_rows(parity.examples(), ROW, objective.steps)

    gradients, figures, totals = blocks.run(objective, weights, frozen, rows)

    assert (figures["anchors"], totals.targets.tolist()) == (53, expected["supervised_per_slot"])
    np.testing.assert_allclose(figures["loss_per_step"], expected["loss_per_slot"], rtol=1e-5)
    assert figures["loss"] == pytest.approx(expected["loss"], rel=1e-5)
    for head in ("confidence_loss", "selector_loss"):
        assert figures.get(head, 0) == pytest.approx(expected.get(head, 0), rel=1e-5)
    assert_close(gradients, blocks.expected_gradients(case), 2e-5)


def plain_block(drafter, example, anchor):
    """The logits of the block at one token of an unshifted sample, with one softmax over all of its keys."""
    config, size = drafter.config, drafter.config.block_size
    before, slots = np.arange(anchor), anchor + np.arange(size)
    context = drafter.context(drafter.fuse(example.aux_states[:anchor]), before)

    def attend(layer, queries, own):
        joined = (jnp.concatenate([old, new[0]]) for old, new in zip(context[layer], own, strict=True))
        keys, values = (part.repeat(queries.shape[2] // part.shape[1], 1) for part in joined)
        age = slots[:, None] - np.append(before, slots)
        visible = (age < (config.windows[layer] or np.inf)) & ((age >= 0) | (not config.causal[layer]))
        scores = jnp.where(visible, jnp.einsum("qhd,khd->hqk", queries[0], keys), -jnp.inf)
        return jnp.einsum("hqk,khd->qhd", jax.nn.softmax(scores), values)[None]

    outputs = drafter.block(example.token_ids[anchor, None], slots[None], attend)[0]
    return drafter.with_markov_bias(
        drafter.logits(outputs), example.token_ids[anchor : anchor + config.draft_tokens]
    )


@pytest.fixture(scope="module")
def windowed():
    """A causal layer whose window slides, and a full one that sees its block both ways."""
    return blocks.setup(*blocks.load("dspark-window"), {"confidence_head_alpha": 0})


@pytest.mark.slow
def test_a_window_slides_with_each_slot_and_a_block_stops_at_a_gap(windowed):
    objective, weights, frozen = windowed
    (sample,) = parity.random_examples([40])
    sample = dataclasses.replace(sample, loss_mask=np.isin(np.arange(40), [20, 21, 23]))
    log_p = parity.dense_teacher(objective, frozen, sample)

    def plain(weights):
        drafter, total = BlockDrafter.build(objective.config, frozen.weights | weights), 0
        for anchor, counted in {20: 2, 21: 1, 23: 1}.items():
            log_q = jax.nn.log_softmax(plain_block(drafter, sample, anchor))[:counted]
            taught = log_p[anchor - 1 : anchor - 1 + counted]
            total += (jnp.exp(taught) * (taught - log_q)).sum(-1) @ np.exp(-np.arange(counted) / 4)
        return total / 4

    loss, wanted = jax.device_get(jax.jit(jax.value_and_grad(plain))(weights))
    gradients, figures, totals = blocks.run(*windowed, parity.packed_rows([sample], ROW, 4))
    assert totals.targets.tolist() == [3, 1, 0, 0] and figures["loss"] == pytest.approx(loss, rel=1e-5)
    assert_close(gradients, wanted)


def test_the_module_gives_the_plain_block_at_every_token(windowed):
    objective, weights, frozen = windowed
    drafter, (sample,) = (
        BlockDrafter.build(objective.config, frozen.weights | weights),
        parity.random_examples([30]),
    )
    logits = jax.jit(lambda: drafter(sample.token_ids[1:], sample.aux_states[:-1]))()
    np.testing.assert_allclose(logits[:, 19], jax.jit(lambda: plain_block(drafter, sample, 20))(), atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "targets"), [("dspark-window", [52, 47, 43, 40]), ("dflash2", [47, 43, 40, 37, 35])]
)
def test_packed_equals_unpacked(case, targets):
    ready = blocks.setup(*blocks.load(case), blocks.loss_settings(case))
    samples = parity.random_examples([3, 5, 30, 2, 17], supervised=1)
    packed, apart = (parity.packed_rows(samples, ROW, len(targets), max_pieces=most) for most in (None, 1))
    assert (len(packed), len(apart)) == (1, 5)
    together, alone = (blocks.run(*ready, rows) for rows in (packed, apart))
    assert together[2].targets.tolist() == alone[2].targets.tolist() == targets
    assert together[1]["loss"] == pytest.approx(alone[1]["loss"], rel=1e-5)
    assert_close(together[0], alone[0])


@pytest.mark.slow
def test_the_fused_kernel_gives_the_same_and_fp8_nearly(windowed):
    (objective, *rest), rows = windowed, parity.packed_rows(parity.random_examples([30]), ROW, 4)
    wanted, figures, _ = blocks.run(objective, *rest, rows)
    for change, tolerance in (
        ({"kernel": Fused(Tiles(*[Tile(16, 32)] * 3), interpret=True)}, 1e-4),
        ({"matmul_dtype": "fp8"}, 0.4),
    ):
        gradients, found, _ = blocks.run(dataclasses.replace(objective, **change), *rest, rows)
        assert found["loss"] == pytest.approx(figures["loss"], rel=tolerance / 10)
        assert_close(gradients, wanted, tolerance)


@pytest.mark.slow
def test_drawn_anchors_give_the_loss_of_those_anchors_alone(windowed):
    """With one supervised token a reply, a block has one guess, so leaving out an anchor is unmasking it."""
    (objective, *rest), key = windowed, jax.random.key(3)
    (row,) = parity.packed_rows(parity.random_examples([70]), ROW, 4)
    row = row._replace(loss_mask=(np.arange(ROW) % 2 == 0) & (row.segment_ids > 0))
    drawn = np.asarray(draw_anchors(row.loss_mask, 0.25, jax.random.fold_in(key, ROW)))
    found = blocks.run(dataclasses.replace(objective, anchor_share=0.25), *rest, [row], key)
    wanted = blocks.run(objective, *rest, [row._replace(loss_mask=drawn)])
    assert found[1]["anchors"] == drawn.sum() < 10 and found[1]["supervised_tokens"] == 35
    assert_close(found[0], wanted[0])


@pytest.mark.parametrize("share", [1, 0.9, 0.55])
def test_overlapping_blocks_get_each_their_own_teachers(windowed, share):
    objective, _, frozen = windowed
    (row,) = parity.packed_rows(parity.random_examples([40, 3, 38], supervised=0.9), ROW, 4)

    @jax.jit
    def compare(row, key):
        indices, _ = objective.anchor_indices(draw_anchors(row.loss_mask, share, key))

        def of_chunk(anchors):
            shared = objective._teaching(frozen, row, anchors, share).logits
            apart = objective.teaching(frozen, row, (anchors[:, None] + np.arange(4)).ravel()).logits
            return jnp.abs(shared - apart).max(-1) * _supervised_ahead(row, anchors, 4).ravel()

        return jax.vmap(of_chunk)(indices[:80].reshape(-1, 5)).max()

    assert max(compare(row, jax.random.key(seed)) for seed in range(20)) < 1e-4


@pytest.mark.parametrize("neighbours", [0, 2000])
def test_every_supervised_token_has_the_same_chance_whatever_it_is_packed_with(neighbours):
    own = np.random.default_rng(0).random(60) < 0.5
    mask = np.concatenate([np.ones(neighbours, bool), own, np.zeros(5, bool)])
    keys = jax.random.split(jax.random.key(0), 4000)
    drawn = np.asarray(jax.vmap(lambda key: draw_anchors(mask, 0.1, key))(keys))
    assert not drawn[:, ~mask].any()
    np.testing.assert_allclose(drawn[:, mask].mean(0), 0.1, atol=0.02)
    assert np.abs(drawn[:, neighbours:].sum(1) - 0.1 * own.sum()).max() <= 1
