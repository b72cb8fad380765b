import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxdraft.drafters.config import DRAFT_IDS, cast_weights
from jaxdraft.drafters.eagle3.family import EAGLE3
from jaxdraft.drafters.eagle3.model import Drafter
from jaxdraft.drafters.objective import Frozen
from jaxdraft.export.load import load_drafter
from jaxdraft.models.architecture import LatentConfig
from jaxdraft.models.target import read_target_head
from tests.support import parity
from tests.support.paths import PARITY
from tests.support.unrolls import ROW, assert_close, run, setup

KL_CASES = [
    *("eagle3", "fc-norm-ttt7-decay", "llama3-rope", "qwen3"),
    *("sliding-window", "speculators-default", "two-layers", "yarn"),
]
QUICK = ("eagle3", "speculators-default", "two-layers")
OTHER_LOSSES = [f"loss-{name}" for name in ("ce", "jsd", "lk-hybrid", "nla", "rkl", "tv")]


@pytest.mark.parametrize(
    "case", [c if c in QUICK else pytest.param(c, marks=pytest.mark.slow) for c in KL_CASES + OTHER_LOSSES]
)
def test_losses_and_gradients_match_speculators(case):
    expected = parity.expected(case)
    steps, supervised = expected["ttt_steps"], np.array(expected["supervised_per_step"])
    unroll, weights, frozen = setup(
        *load_drafter(PARITY / case),
        steps,
        window_slides=False,
        loss=expected["loss_fn"],
        decay=expected["ttt_step_loss_decay"],
    )
    by_step = unroll.step_weights(supervised) / np.float32(supervised[0])
    rows = parity.packed_rows(parity.examples(), ROW, steps)

    losses, targets, gradients = run(unroll, weights, frozen, rows, by_step)

    assert targets.tolist() == supervised.tolist()
    np.testing.assert_allclose(losses / targets, expected["loss_per_step"], rtol=1e-5)
    np.testing.assert_allclose(losses @ by_step, expected["loss"], rtol=1e-5)
    assert_close(gradients, parity.expected_gradients(case))


def against_dense(config, weights, samples, steps):
    unroll, weights, frozen = setup(config, weights, steps)
    by_step = np.linspace(1, 0.5, steps, dtype=np.float32)

    def dense(weights):
        losses = sum(parity.dense_losses(unroll, weights, frozen, sample) for sample in samples)
        return losses @ by_step, losses

    wanted, wanted_losses = jax.jit(jax.grad(dense, has_aux=True))(weights)
    losses, _, gradients = run(unroll, weights, frozen, parity.packed_rows(samples, ROW, steps), by_step)
    np.testing.assert_allclose(losses, wanted_losses, rtol=1e-5)
    assert_close(gradients, jax.device_get(wanted))


@pytest.mark.slow
def test_a_window_slides_with_each_step_even_past_the_own_keys():
    config, weights = load_drafter(PARITY / "two-layers")
    against_dense(dataclasses.replace(config, windows=(2, 7)), weights, parity.random_examples([50]), 4)


@pytest.mark.slow
def test_an_mla_head_matches_the_dense_unroll():
    config, weights = load_drafter(PARITY / "yarn")
    layer = dataclasses.replace(config.layer, num_kv_heads=4, latent=LatentConfig(24, 12, 8, 4, 10))
    config = dataclasses.replace(config, layer=layer, fc_norm=True)
    weights = EAGLE3.new_weights(
        config, read_target_head(str(parity.TARGET)), weights[DRAFT_IDS], 0, "uniform"
    )
    against_dense(config, weights, parity.random_examples([40]), 2)


@pytest.mark.slow
@pytest.mark.parametrize(("both_norms", "table"), [(True, True), (False, False)])
def test_gains_that_are_not_folded_and_rows_without_a_table_match_the_dense_unroll(
    monkeypatch, both_norms, table
):
    monkeypatch.setattr("jaxdraft.drafters.eagle3.unroll._LARGEST_TABLE", 2**30 * table)
    config, weights = load_drafter(PARITY / "eagle3")
    layer = dataclasses.replace(config.layer, qkv_bias=True)
    config = dataclasses.replace(config, layer=layer, fc_norm=True, norm_before_fc=both_norms)
    rng, shapes = np.random.default_rng(0), Drafter.weight_shapes(config)
    vectors = {name: rng.normal(size=shape).astype(np.float32) for name, shape in shapes.items()}
    against_dense(config, vectors | weights, parity.random_examples([40]), 2)


def plain_case(steps=3, **options):
    return setup(*load_drafter(PARITY / "eagle3"), steps, **{"window_slides": False} | options)


def test_no_shift_crosses_the_end_of_a_segment():
    unroll, weights, frozen = plain_case(steps=4)
    samples, ones = parity.random_examples([3, 5], supervised=1), np.ones(4, np.float32)
    packed, apart = (parity.packed_rows(samples, ROW, 4, max_pieces=most) for most in (None, 1))
    assert (len(packed), len(apart)) == (1, 2)
    together, alone = (run(unroll, weights, frozen, rows, ones) for rows in (packed, apart))
    assert together[1].tolist() == alone[1].tolist() == [6, 4, 2, 1]
    np.testing.assert_allclose(together[0], alone[0], rtol=1e-5)
    assert_close(together[2], alone[2])


def test_a_row_without_targets_adds_nothing():
    unroll, weights, frozen = plain_case()
    (row,) = parity.packed_rows(parity.random_examples([30]), ROW, 3)
    for empty in (row._replace(loss_mask=np.zeros(ROW, bool)), jax.tree.map(np.zeros_like, row)):
        losses, targets, gradients = run(unroll, weights, frozen, [empty], np.ones(3, np.float32))
        assert not losses.any() and not targets.any()
        assert not any(gradient.any() for gradient in gradients.values())


@pytest.mark.slow
def test_a_split_sample_is_exact_under_a_window():
    unroll, weights, frozen = setup(*load_drafter(PARITY / "sliding-window"), 3)
    (sample,) = parity.random_examples([200])
    rows = parity.packed_rows([sample], ROW, 3, overlap=8 + 2)
    losses, _, _ = run(unroll, weights, frozen, rows, np.ones(3, np.float32))
    assert len(rows) == 3
    wanted = jax.jit(lambda: parity.dense_losses(unroll, weights, frozen, sample))()
    np.testing.assert_allclose(losses, wanted, rtol=1e-5)


@pytest.mark.slow
def test_noise_is_the_same_on_the_way_forward_and_back():
    unroll, weights, frozen = plain_case()
    (row,) = parity.packed_rows(parity.random_examples([ROW + 1]), ROW, 3)
    key, ones = jax.random.key(1), np.ones(3, np.float32)
    noise = [jax.random.uniform(jax.random.fold_in(key, t), (3, 40), minval=-1) for t in range(ROW)]
    noisy = run(dataclasses.replace(unroll, noise_std=0.5), weights, frozen, [row], ones, key)
    by_hand = run(
        unroll, weights, frozen, [row._replace(aux_states=row.aux_states + np.array(noise) / 2)], ones
    )
    np.testing.assert_allclose(noisy[0], by_hand[0], rtol=1e-5)
    assert_close(noisy[2], by_hand[2])


@pytest.mark.slow
def test_bfloat16_compute_stays_close_and_accumulates_in_float32():
    unroll, weights, frozen = plain_case()
    rows, ones = parity.packed_rows(parity.examples(), ROW, 3), np.ones(3, np.float32)
    low = Frozen(
        cast_weights(frozen.weights, jnp.bfloat16),
        frozen.teacher_gain,
        frozen.teacher_head.astype(jnp.bfloat16),
    )
    losses, _, gradients = run(unroll, weights, low, rows, ones)
    wanted_losses, _, wanted = run(unroll, weights, frozen, rows, ones)
    np.testing.assert_allclose(losses, wanted_losses, rtol=5e-3)
    assert {gradient.dtype.name for gradient in gradients.values()} == {"float32"}
    assert_close(gradients, wanted, 0.06)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "least", "most"), [("bfloat16", 1e-3, 0.03), ("fp8", 0.03, 0.3)])
def test_narrower_products_stay_close(name, least, most):
    unroll, weights, frozen = plain_case()
    rows, ones = parity.packed_rows(parity.examples(), ROW, 3), np.ones(3, np.float32)
    losses, _, gradients = run(dataclasses.replace(unroll, matmul_dtype=name), weights, frozen, rows, ones)
    wanted_losses, _, wanted = run(unroll, weights, frozen, rows, ones)
    np.testing.assert_allclose(losses, wanted_losses, rtol=most / 10)
    assert_close(gradients, wanted, most)
    assert all(np.linalg.norm(gradients[n] - w) > least * np.linalg.norm(w) for n, w in wanted.items())
