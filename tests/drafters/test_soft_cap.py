"""A target's scale and soft cap belong to the teacher, and not to the drafter."""

import dataclasses
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file

from jaxdraft.config.target import HeadConfig
from jaxdraft.drafters.config import DRAFT_IDS, EMBEDDING, LM_HEAD
from jaxdraft.drafters.families import family_of
from jaxdraft.export.load import load_drafter
from jaxdraft.models.target import read_target_head
from jaxdraft.runs.logs import read_metrics
from tests.support import blocks, parity, tiny, training, unrolls
from tests.support.paths import PARITY
from tests.support.unrolls import ROW, assert_close

SCALE, CAP = 0.8, 3.0  # Far beyond a cap, float32 would tie the best tokens.
TENSORS = load_file(parity.TARGET / "model.safetensors")


def plain_logits(state, head):
    normed = state / np.sqrt((state**2).mean(-1, keepdims=True) + 1e-5) * TENSORS["model.norm.weight"]
    return CAP * np.tanh(SCALE * (normed @ np.asarray(head)) / CAP)


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    config = json.loads((parity.TARGET / "config.json").read_text())
    config |= {"logit_scale": SCALE, "final_logit_softcapping": CAP}
    return tiny.write_model(tmp_path_factory.mktemp("capped"), config, TENSORS)


@pytest.fixture
def dense(monkeypatch):
    """EAGLE-3's objective, and the plain unroll's summed losses as a function of its weights."""

    def teacher(_, frozen, example):
        return jax.nn.log_softmax(plain_logits(example.last_state[1:], head))

    unroll, weights, frozen = unrolls.setup(*load_drafter(PARITY / "eagle3"), 3)
    head = np.asarray(frozen.teacher_head)
    monkeypatch.setattr(parity, "dense_teacher", teacher)
    return (
        unroll,
        weights,
        frozen,
        lambda w, samples: sum(parity.dense_losses(unroll, w, frozen, s) for s in samples),
    )


def test_eagle3_matches_the_dense_unroll(dense):
    (unroll, weights, frozen, losses), samples = dense, parity.examples()[:1]
    capped, rows = (
        dataclasses.replace(unroll, teacher=HeadConfig(SCALE, CAP)),
        parity.packed_rows(samples, ROW, 3),
    )
    found, _, gradients = unrolls.run(capped, weights, frozen, rows, np.ones(3, np.float32))
    wanted, wanted_gradients = jax.jit(jax.value_and_grad(lambda w: losses(w, samples).sum()))(weights)
    np.testing.assert_allclose(found.sum(), wanted, rtol=1e-5)
    assert_close(gradients, jax.device_get(wanted_gradients))


@pytest.mark.slow
def test_a_block_drafter_learns_as_from_the_plain_logits():
    """The reference has the logits for last states, and the identity for a head."""
    objective, weights, frozen = blocks.setup(*blocks.load("dspark"), blocks.loss_settings("dspark"))
    rows = parity.packed_rows(parity.examples(), ROW, objective.steps)
    found = blocks.run(dataclasses.replace(objective, teacher=HeadConfig(SCALE, CAP)), weights, frozen, rows)
    given = [row._replace(last_state=plain_logits(row.last_state, frozen.teacher_head)) for row in rows]
    identity = frozen._replace(teacher_gain=None, teacher_head=jnp.eye(frozen.teacher_head.shape[1]))
    wanted = blocks.run(objective, weights, identity, given)
    assert found[1]["loss"] == pytest.approx(wanted[1]["loss"], rel=1e-5)
    assert found[1]["confidence_loss"] == pytest.approx(wanted[1]["confidence_loss"], rel=1e-5)
    assert_close(found[0], wanted[0], 2e-5)


@pytest.mark.slow
def test_train_and_eval_take_both_from_the_config(jaxdraft, tmp_path, target, dense):
    (_, weights, _, losses), samples = dense, parity.examples()
    wanted = jax.jit(lambda: losses(weights, samples))() / np.array(
        parity.expected("eagle3")["supervised_per_step"]
    )
    store = parity.write_store(tmp_path / "store", samples)
    jaxdraft(*training.command(store, tmp_path / "run", "--target", target, "--max-steps", 1))
    (trained,) = (line for line in read_metrics(tmp_path / "run") if "loss_per_step" in line)
    flags = ["--target", target, "--data-path", store, "--total-seq-len", 82, "--chunk-size", 32, "--json"]
    evaluated = json.loads(jaxdraft("eval", "--drafter", PARITY / "eagle3", *flags).out)
    np.testing.assert_allclose(
        [trained["loss_per_step"], evaluated["loss_per_step"]], [wanted] * 2, rtol=1e-4
    )


@pytest.mark.slow
def test_sampled_acceptance_follows_the_capped_distribution(jaxdraft, tmp_path):
    """Under so low a cap, all 160 tokens are equally likely."""
    config = json.loads((parity.TARGET / "config.json").read_text())
    flat = tiny.write_model(tmp_path / "flat", config | {"final_logit_softcapping": 1e-4}, TENSORS)
    store = parity.write_store(tmp_path / "store", parity.examples())
    flags = ["--target", flat, "--data-path", store, "--total-seq-len", 82, "--chunk-size", 32, "--json"]
    found = json.loads(jaxdraft("eval", "--drafter", PARITY / "eagle3", *flags, "--temperature", 1).out)
    assert [found["teacher_probability"], found["expected_probability"]] == pytest.approx(
        [1 / 160] * 2, rel=1e-3
    )


def test_a_drafter_inherits_the_matrices_as_engines_share_them(target):
    config, weights = blocks.load("dspark")
    head = read_target_head(target)
    new = family_of(config).new_weights(config, head, weights[DRAFT_IDS], 0, "uniform")
    np.testing.assert_array_equal(new[EMBEDDING], TENSORS["model.embed_tokens.weight"])
    np.testing.assert_array_equal(new[LM_HEAD], TENSORS["lm_head.weight"].T)
    state = parity.examples()[0].last_state
    np.testing.assert_allclose(
        head.logits(head.normed(state, 1e-5)), plain_logits(state, head.head.T), atol=1e-5
    )
