"""The parity fixtures as the trainer's own records, and the plain unroll that the fast one must equal."""

import functools
import json
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from safetensors.numpy import load_file

from jaxdraft.data.batches import RowReader
from jaxdraft.data.dataset import Example, FeatureDataset, FeatureInfo, SampleIndex, Skips
from jaxdraft.data.packing import cut_segments, pack, supervised_samples
from jaxdraft.drafters.eagle3.model import Drafter
from jaxdraft.storage.writer import StoreWriter
from tests.support.paths import PARITY

TARGET = PARITY / "target"
INFO = FeatureInfo(str(TARGET), (2, 4, 5), 3, 40, False, np.dtype(np.float32))


@functools.cache
def examples():
    stored = load_file(PARITY / "samples.safetensors")
    parts = [
        [stored[f"{i}.{name}"] for name in ("token_ids", "loss_mask", "hidden_states")] for i in range(5)
    ]
    return [Example(ids, mask.astype(bool), states[:, :3], states[:, 3]) for ids, mask, states in parts]


def expected(case):
    return json.loads((PARITY / case / "expected.json").read_text())


def random_examples(lengths, seed=0, supervised=0.6):
    rng = np.random.default_rng(seed)
    return [
        Example(
            rng.integers(160, size=n),
            np.append(rng.random(n - 1) < supervised, True),
            rng.normal(size=(n, 3, 40)).astype(np.float32),
            rng.normal(size=(n, 40)).astype(np.float32),
        )
        for n in lengths
    ]


def write_store(folder, samples, storage="float32"):
    with StoreWriter(folder, INFO, storage) as writer:
        for example in samples:
            writer.add(example)
        writer.finish(samples)
    return folder


@dataclass
class InMemory(FeatureDataset):
    examples: list
    info: FeatureInfo = INFO

    @functools.cached_property
    def index(self):
        return SampleIndex.from_masks(example.loss_mask for example in self.examples)

    def sample(self, number):
        return self.examples[number]

    def read(self, stretches):
        return [Example(*(part[a:b] for part in vars(self.examples[i]).values())) for i, a, b in stretches]


def packed_rows(samples, length, steps, overlap=None, max_pieces=None):
    features = InMemory(samples)
    overlap = steps - 1 if overlap is None else overlap
    pieces = cut_segments(features.index, supervised_samples(features.index), length, steps, overlap)
    plan = pack(pieces, np.arange(len(pieces)), length, max_pieces, np.random.default_rng(0))
    reader = RowReader(features, plan, 160, Skips(0))
    return [reader.read(number, length) for number in range(len(plan))]


def dense_logits(drafter, example, steps):
    """One sample, every position at every step, and one softmax over all the keys of all steps so far."""
    tokens = jnp.pad(example.token_ids[1:], (0, steps))
    t = np.arange(len(example.token_ids) - 1)
    seen = [[] for _ in drafter.layers]

    def attend(k, layer, queries, own):
        seen[layer].append(own)
        group = queries.shape[1] // own.keys.shape[1]
        keys, values = (jnp.concatenate(parts).repeat(group, 1) for parts in zip(*seen[layer], strict=True))
        visible = np.concatenate([t[:, None] >= t] + [t[:, None] == t] * k, axis=1)
        if window := drafter.config.windows[layer]:
            visible &= np.concatenate([t + j for j in range(k + 1)]) > (t + k - window)[:, None]
        scores = jnp.where(visible, jnp.einsum("qhd,khd->hqk", queries, keys), -jnp.inf)
        return jnp.einsum("hqk,khd->qhd", jax.nn.softmax(scores), values)

    hidden, logits = drafter.fuse(example.aux_states[:-1]), []
    for k in range(steps):
        hidden, normed = drafter.step(
            drafter.embed(tokens[t + k]), hidden, t + k, functools.partial(attend, k)
        )
        logits.append(drafter.logits(normed))
    return logits


def dense_teacher(unroll, frozen, example):
    state = example.last_state[1:]
    normed = state / np.sqrt((state**2).mean(-1, keepdims=True) + unroll.teacher_eps) * frozen.teacher_gain
    return jax.nn.log_softmax(normed @ frozen.teacher_head)


def dense_losses(unroll, weights, frozen, example):
    """The summed KL of each step."""
    log_p, sums = dense_teacher(unroll, frozen, example), []
    drafter = Drafter.build(unroll.config, frozen.weights | weights)
    for k, logits in enumerate(dense_logits(drafter, example, unroll.steps)):
        log_q = jax.nn.log_softmax(logits[: len(log_p[k:])])
        sums.append((jnp.exp(log_p[k:]) * (log_p[k:] - log_q)).sum(-1) @ example.loss_mask[1 + k :])
    return jnp.stack(sums)


def expected_gradients(case):
    """Under our names, with kernels as [in, out]."""
    stored = load_file(PARITY / case / "gradients.safetensors")
    return {
        name.removesuffix("weight") + ("kernel" if value.ndim == 2 else "scale"): value.T
        for name, value in stored.items()
    }
