import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxdraft.drafters.config import LM_HEAD
from jaxdraft.drafters.eagle3.model import Drafter
from jaxdraft.drafters.eagle3.unroll import anchors_per_step
from jaxdraft.export.load import load_drafter
from jaxdraft.runs.logs import read_metrics
from tests.support import parity, training
from tests.support.paths import DATA, PARITY
from tests.support.unrolls import CHUNK, ROW, assert_close, run_for_totals, setup

STEPS = 4


def two_sided(head):
    """Two opposite tokens win nearly always, so a random drafter is right half the time."""
    return jnp.concatenate([8 * head[:, :1], -8 * head[:, :1], head[:, 2:] / 8], axis=1)


def dense_tables(unroll, weights, frozen, samples):
    """For each step and place of the samples' row: the loss, whether the guess is the teacher's best, and
    the drafter's log-probability of that."""
    drafter, tables = Drafter.build(unroll.config, frozen.weights | weights), []
    for sample in samples:
        log_p = parity.dense_teacher(unroll, frozen, sample)
        by_step = []
        for k, logits in enumerate(parity.dense_logits(drafter, sample, STEPS)):
            log_q, ahead = jax.nn.log_softmax(logits), jnp.roll(log_p, -k, 0)
            best = ahead.argmax(-1)
            loss = (jnp.exp(ahead) * (ahead - log_q)).sum(-1)
            by_step.append([loss, log_q.argmax(-1) == best, log_q[np.arange(len(best)), best]])
        tables.append(jnp.array(by_step))
    return jnp.concatenate(tables, -1).swapaxes(0, 1)


def dense_mask(counted, right, log_q, lots, sizes):
    """Which targets are trained, and how many live drafts there were and were dropped."""
    mask, live, dropped = np.zeros_like(counted), np.zeros(STEPS, int), np.zeros(STEPS, int)
    anchors = np.flatnonzero(counted.any(0)).tolist()
    for start in range(0, len(anchors), CHUNK):
        kept = anchors[start : start + CHUNK]
        for k, size in enumerate(sizes):
            alive = {t for t in kept if (counted[:k, t] & right[:k, t]).all()}

            def rank(t, k=k, alive=alive):
                path = log_q[:k, t].sum() if counted[:k, t].all() else -np.inf
                return (
                    (True, t in alive, lots[t] if t in alive else path) if counted[k:, t].any() else (False,)
                )

            kept = sorted(sorted(kept, key=rank, reverse=True)[:size])
            mask[k, kept] = counted[k, kept]
            if k:
                live[k] += counted[k, list(alive)].sum()
                dropped[k] += counted[k, list(alive - set(kept))].sum()
    return mask, live, dropped


@pytest.mark.parametrize(
    ("case", "keep"), [("eagle3", 0.4), pytest.param("two-layers", 0.5, marks=pytest.mark.slow)]
)
def test_a_pruned_unroll_is_the_dense_one_under_a_mask(case, keep):
    unroll, weights, frozen = setup(*load_drafter(PARITY / case), STEPS, keep=keep)
    weights[LM_HEAD] = two_sided(weights[LM_HEAD])
    frozen = frozen._replace(teacher_head=two_sided(frozen.teacher_head))
    samples, key = parity.random_examples([51, 25], supervised=0.85), jax.random.key(3)
    (row,) = parity.packed_rows(samples, ROW, STEPS)
    by_step = np.linspace(1, 0.5, STEPS, dtype=np.float32)
    counted = np.array(
        [np.concatenate([np.pad(s.loss_mask[1 + k :], (0, k)) for s in samples]) for k in range(STEPS)]
    )
    tables = jax.jit(lambda weights: dense_tables(unroll, weights, frozen, samples))
    (losses, right, log_q), pull_back = jax.vjp(tables, weights)
    lots = np.asarray(jax.random.uniform(jax.random.fold_in(key, ROW), (ROW,)))
    sizes = anchors_per_step(CHUNK, STEPS, keep)
    mask, live, dropped = dense_mask(counted, np.asarray(right, bool), np.asarray(log_q), lots, sizes)
    assert 0 < dropped.sum() < live.sum() < counted[1:].sum() and mask[1:].sum() > live.sum() - dropped.sum()

    gradients, totals = run_for_totals(unroll, weights, frozen, [row], by_step, key)

    assert totals.targets.tolist() == counted.sum(1).tolist()
    assert totals.trained.tolist() == mask.sum(1).tolist()
    assert (totals.live.tolist(), totals.live_dropped.tolist()) == (live.tolist(), dropped.tolist())
    np.testing.assert_allclose(totals.loss, (losses * mask).sum(1), rtol=1e-5)
    (wanted,) = pull_back(jnp.zeros((3, *mask.shape)).at[0].set(mask * by_step[:, None]))
    assert_close(gradients, jax.device_get(wanted))


def test_step_sizes_fall_by_the_share_and_suit_a_card():
    assert anchors_per_step(8192, 3, 1) == [8192] * 3
    assert anchors_per_step(8192, 3, 0.7) == [8192, 5760, 4096]
    assert anchors_per_step(10, 5, 0.3) == [10, 3, 1, 1, 1]


def without(arguments, flag):
    at = arguments.index(flag)
    return arguments[:at] + arguments[at + 2 :]


@pytest.mark.slow
def test_a_run_keeps_the_pruning_that_it_began_with_and_validates_without(jaxdraft, store, tmp_path):
    flags = ["--train-data-ratio", 0.8, "--lr", 0, "--max-steps"]
    jaxdraft(*training.command(store, tmp_path / "exact", *flags, 1))
    arguments = without(training.command(store, tmp_path / "pruned", *flags), "--ttt-keep")
    jaxdraft(*arguments, 1, "--ttt-keep", 0.5)
    assert "--ttt-keep 0.5" in jaxdraft(*arguments, 2).err
    (_, exact, validated), (_, pruned, also_validated, *_) = (
        read_metrics(tmp_path / n) for n in ("exact", "pruned")
    )
    assert also_validated == validated and "live_dropped_share" not in exact
    assert pruned["loss_per_step"][0] == pytest.approx(exact["loss_per_step"][0], rel=1e-5)
    assert pruned["trained_per_step"][0] == exact["supervised_tokens"]
    assert 0 < pruned["loss_per_step"][2] < exact["loss_per_step"][2]
    assert all(0 <= share <= 1 for share in training.steps(tmp_path / "pruned", "live_dropped_share"))


def test_a_released_run_resumes_with_the_exact_step(jaxdraft, tmp_path, monkeypatch):
    monkeypatch.chdir(DATA)
    run = shutil.copytree("formats/run-1-adamw", tmp_path / "run")
    jaxdraft("train", "--config", run / "config.yaml", "--save-path", run, "--max-steps", 3)
    resolved = (run / "config.yaml").read_text()
    assert "ttt_keep: 1.0" in resolved and "reduce_dtype: float32" in resolved
