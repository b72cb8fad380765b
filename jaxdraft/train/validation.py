"""A drafter's loss on stored features, and the acceptance that an engine would see on the same replies.

A target that samples accepts a greedy draft token if it draws that token. A reply that was sampled in the
same way holds those very draws, and the next draft token is judged after the one that was drawn, so replaying
it is exact. For any other reply the draw is made anew, and the next is judged after the stored token.
"""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.stages import Compiled
from jaxtyping import Array, Bool, Float, Int

from jaxdraft import console
from jaxdraft.config.target import GREEDY, Sampling
from jaxdraft.config.training import RowSettings, StepSettings
from jaxdraft.data.batches import NO_ROW, Row, RowReader, row_layout
from jaxdraft.data.dataset import FeatureDataset, FeatureInfo, Skips
from jaxdraft.data.packing import pack, seeded
from jaxdraft.data.schedule import cut_for_rows, microbatches
from jaxdraft.decode.acceptance import Acceptance, Drafts, summarize, walk
from jaxdraft.decode.sampling import truncated
from jaxdraft.decode.speedup import recommend
from jaxdraft.devices.gpus import compile_for
from jaxdraft.drafters.config import cast_weights
from jaxdraft.drafters.families import family_of
from jaxdraft.drafters.objective import Frozen, Objective, Totals
from jaxdraft.errors import UserError
from jaxdraft.models.layers import Weights
from jaxdraft.ops.slices import add, at, take
from jaxdraft.runs.split import HELD_OUT_SET
from jaxdraft.sharding import AXIS
from jaxdraft.train.loader import feed

# Truncating holds several arrays of this many positions by the whole vocabulary.
_CHUNK = 256
# Replies pass for the teacher's draws within so many standard errors, and this share for rounded states.
_ERRORS, _ROUNDING = 3.5, 0.01
# Greedy replies agree with the teacher everywhere but at near ties, which stored states' rounding can flip.
_GREEDY_AGREEMENT = 0.97
# Validation makes logits over the whole vocabulary, and gains nothing from larger chunks.
_LARGEST_CHUNK = 1024


class _Probabilities(NamedTuple):
    """For each position of a row, or of one shifted sample."""

    token_ids: Int[Any, "tokens"]
    drafted: Int[Any, "tokens steps"]  # -1 where nothing counts
    of_drafted: Float[Any, "tokens steps"]  # the teacher's probability of draft token k, k positions on

    def replayed(self) -> Bool[np.ndarray, "tokens steps"]:
        """A sample's hits, if its own tokens are the target's draws."""
        following = np.pad(self.token_ids[1:], (0, 1), constant_values=-1)
        return (self.drafted >= 0) & (self.drafted == self._ahead(following, -1))

    def drawn(self, seed: int, sample: int) -> Bool[np.ndarray, "tokens steps"]:
        """A sample's hits with new draws. Every drafter meets the same luck at a position."""
        luck = seeded(seed, sample).random(len(self.token_ids))
        return self._ahead(luck, 1) < self.of_drafted

    def _ahead(self, values: np.ndarray, beyond: int) -> np.ndarray:
        steps = self.drafted.shape[1]
        padded = np.pad(values, (0, steps - 1), constant_values=beyond)
        return np.lib.stride_tricks.sliding_window_view(padded, steps)


@dataclass(frozen=True)
class Likelihood:
    """The teacher's mean probability of the reply tokens, and what that would be for its own draws."""

    found: float
    expected: float
    error: float

    @classmethod
    def of(cls, sums: Float[np.ndarray, "3"], tokens: int) -> Self:
        found, expected, variance = (sums / max(tokens, 1)).tolist()
        return cls(found, expected, math.sqrt(max(variance, 0) / max(tokens, 1)))

    @property
    def fits(self) -> bool:
        return abs(self.found - self.expected) <= _ERRORS * self.error + _ROUNDING * self.expected


@dataclass(frozen=True)
class Validation:
    loss: float
    loss_per_step: list[float]
    head_losses: Mapping[str, float]  # by name, what a family's own heads add to `loss`
    supervised_per_step: list[int]
    teacher_agreement: float  # the share of reply tokens that are the teacher's best
    acceptance: Acceptance | None  # None if no reply has two tokens
    drafts: Drafts
    sampling: Sampling
    likelihood: Likelihood | None  # None if the sampling is greedy
    block: int | None  # the one length that a block drafter is served at
    sets: Mapping[str, "Validation"] = dataclasses.field(default_factory=dict)  # of --val-data-path, by name

    @property
    def exact(self) -> bool:
        """An engine drafts on the target's own output, so only replies that it wrote so replay exactly."""
        return self.likelihood.fits if self.likelihood else self.teacher_agreement >= _GREEDY_AGREEMENT

    def plain(self) -> dict[str, Any]:
        names = ("loss", "loss_per_step", "supervised_per_step", "teacher_agreement")
        fields = {name: getattr(self, name) for name in names} | dict(self.head_losses)
        if likelihood := self.likelihood:
            fields |= {"teacher_probability": likelihood.found, "expected_probability": likelihood.expected}
        if self.acceptance is not None:
            drafted = len(self.acceptance.accepted_per_position)
            fields |= {"exact": self.exact, "num_draft_tokens": drafted} | self.acceptance.plain()
            fields |= recommend(self.acceptance.rates, block=self.block).plain()
        if self.sets:
            fields["sets"] = {name: each.plain() for name, each in self.sets.items()}
        return fields

    def headline(self) -> str:
        if self.sets:
            return "; ".join(f"on {name}: {each.headline()}" for name, each in self.sets.items())
        if self.acceptance is None:
            return f"loss {self.loss:.4f}"
        return (
            f"loss {self.loss:.4f}, {'predicted' if self.exact else 'estimated'} acceptance length "
            f"{self.acceptance.acceptance_length:.3f} ({self.teacher_agreement:.0%} of reply tokens are the "
            "teacher's best)"
        )

    def text(self) -> str:
        by_step = ", ".join(f"{loss:.4f}" for loss in self.loss_per_step)
        lines = [f"Loss: {self.loss:.4f} (by step: {by_step})"]
        if self.acceptance:
            lines += [self._verdict(), self.acceptance.text()]
        return console.Lines(*lines)

    def _verdict(self) -> str:
        if self.likelihood is None:
            fit = f"{self.teacher_agreement:.1%} of reply tokens are the teacher's best"
        else:
            fit = (
                f"At {self.sampling.text()}, the teacher gives reply tokens a mean probability of "
                f"{self.likelihood.found:.3f}, and its own draws {self.likelihood.expected:.3f}"
            )
        decoding = "greedy decoding" if self.sampling.greedy else "that sampling"
        verdict = f"a prediction of {decoding}" if self.exact else "only an estimate"
        return f"{fit}, so what follows is {verdict}."


class _Positions(NamedTuple):
    """Of a row, or of one shifted sample."""

    loss_mask: Bool[np.ndarray, "tokens"]
    hits: Bool[np.ndarray, "tokens steps"]  # in greedy decoding
    probabilities: _Probabilities | None


class _Marks(NamedTuple):
    segment_ids: Int[np.ndarray, "tokens"]
    positions: _Positions
    agreement: Int[np.ndarray, "2"]  # reply tokens that are the teacher's best, and all that were compared
    likelihood: Float[np.ndarray, "3"]  # the sums for `Likelihood`


class Validator:
    """Validates on each of the named `sets` of samples, with the same rows each time."""

    def __init__(
        self,
        settings: StepSettings,
        objective: Objective,
        mesh: Mesh,
        features: FeatureDataset,
        sets: Mapping[str, np.ndarray],
        skips: Skips,
        head: Float[np.ndarray, "vocab target"],
        frozen: Frozen,
        sampling: Sampling = GREEDY,
    ) -> None:
        steps = max(settings.ttt_steps, settings.num_draft_tokens or 1)  # for the loss, and for the drafts
        chunk_size = min(objective.chunk_size, -(-_LARGEST_CHUNK // objective.width))
        self._objective = dataclasses.replace(objective, steps=steps, chunk_size=chunk_size)
        self._settings, self._mesh, self._frozen, self._sampling = settings, mesh, frozen, sampling
        self._drafted = settings.num_draft_tokens or steps
        self._head = np.ascontiguousarray(head, frozen.teacher_head.dtype)
        self._whole = NamedSharding(mesh, PartitionSpec())
        self._readers = {}
        deep = settings.as_settings(RowSettings, ttt_steps=steps)
        for name, samples in sets.items():
            segments = cut_for_rows(features.index, samples, deep, objective.config.reach)
            rows = pack(segments, np.arange(len(segments)), deep.total_seq_len, deep.batch_size, seeded(0))
            self._readers[name] = RowReader(features, rows, objective.config.vocab_size, skips)
        self.program = self._compile(features.info)

    def __call__(self, weights: Weights, before_rows: Callable[[], None] = lambda: None) -> Validation:
        """The figures of the first set, which decide the best checkpoint. Named sets are listed in them."""
        sets = {name: self._validate(reader, weights, before_rows) for name, reader in self._readers.items()}
        first = next(iter(sets.values()))
        return first if list(sets) == [HELD_OUT_SET] else dataclasses.replace(first, sets=sets)

    def _compile(self, info: FeatureInfo) -> Compiled:
        given = functools.partial(jax.ShapeDtypeStruct, dtype=self._head.dtype, sharding=self._whole)
        shapes = family_of(self._objective.config).weight_shapes(self._objective.config)
        copy = {name: given(shape) for name, shape in shapes.items() if name not in self._frozen.weights}
        layout = row_layout(self._settings.total_seq_len * self._mesh.size, info)
        by_device = NamedSharding(self._mesh, PartitionSpec(AXIS))
        rows = Row(*(jax.ShapeDtypeStruct(*part, sharding=by_device) for part in layout))
        marker = _marker(self._objective, self._mesh, self._sampling)
        lowered = marker.lower(copy, self._frozen, given(self._head.shape), rows)
        return compile_for(self._mesh.devices.flat[0].platform, lowered)

    def _validate(self, reader: RowReader, weights: Weights, before_rows: Callable[[], None]) -> Validation:
        sums: Any = (jax.device_get(self._objective.no_totals()), np.zeros(2, int), np.zeros(3))
        sums = jax.tree.map(lambda zeros: zeros.astype(np.float64 if zeros.dtype.kind == "f" else int), sums)
        walks: list[list[Drafts]] = []
        split: dict[int, _Positions] = {}
        for number, totals, marks in self._rows(reader, weights, before_rows):
            sums = add(sums, (totals, marks.agreement, marks.likelihood))
            walks += [self._walks(*sample) for sample in self._whole_samples(reader, number, marks, split)]
        walks += [self._walks(*sample) for sample in split.items()]
        totals, (agreeing, compared), moments = sums
        totals = jax.tree.map(lambda sums: sums[: self._settings.ttt_steps] if sums.ndim else sums, totals)
        if not totals.targets[0]:
            raise UserError("Every sample to evaluate was skipped, for the reasons above.")
        likelihood = None if self._sampling.greedy else Likelihood.of(moments, int(compared))
        joined = Drafts.join(kinds[1 if likelihood and likelihood.fits else 0] for kinds in walks)
        acceptance = summarize(joined, self._drafted) if len(joined) else None
        figures, agreement = self._objective.figures(totals), float(agreeing / max(compared, 1))
        heads = {name: value for name, value in figures.items() if name.endswith("_loss")}
        losses = figures["loss"], figures["loss_per_step"], heads, totals.targets.tolist()
        block = self._objective.config.draft_tokens
        return Validation(*losses, agreement, acceptance, joined, self._sampling, likelihood, block)

    def _rows(
        self, reader: RowReader, weights: Weights, before_rows: Callable[[], None]
    ) -> Iterator[tuple[int, Totals, _Marks]]:
        # These two are on the devices only for as long as the step's gradients are not.
        copy = jax.jit(cast_weights, static_argnums=1, out_shardings=self._whole)(weights, self._head.dtype)
        head = jax.make_array_from_callback(self._head.shape, self._whole, lambda _: self._head)
        numbers = microbatches(np.arange(len(reader.plan)), self._mesh.size)
        fed = feed(reader, numbers, self._mesh, self._settings.prefetch_gib)
        with closing(fed), console.progress("evaluating", len(numbers)) as advance:
            for microbatch in numbers.tolist():
                before_rows()
                results = jax.device_get(self.program(copy, self._frozen, head, next(fed)))
                for device, number in enumerate(microbatch):
                    if number != NO_ROW:
                        yield number, *jax.tree.map(lambda leaf, device=device: leaf[device], results)
                advance()

    def _whole_samples(
        self, reader: RowReader, number: int, marks: _Marks, split: dict[int, _Positions]
    ) -> Iterator[tuple[int, _Positions]]:
        """The segments of a split sample are gathered in `split`, to be walked once they are whole."""
        segments, lengths = reader.plan.row(number), reader.features.index.lengths
        starts = zip(segments.sample.tolist(), segments.start.tolist(), strict=True)
        for segment, (sample, start) in enumerate(starts):
            chosen, size = np.flatnonzero(marks.segment_ids == segment + 1), lengths[sample] - 1
            positions = jax.tree.map(operator.itemgetter(chosen), marks.positions)
            if len(chosen) == size:
                yield sample, positions
                continue
            if sample not in split:
                split[sample] = jax.tree.map(functools.partial(_nothing, size), positions)
            for gathered, part in zip(
                jax.tree.leaves(split[sample]), jax.tree.leaves(positions), strict=True
            ):
                span = gathered[start : start + len(chosen)]
                np.maximum(span, part, out=span)

    def _walks(self, sample: int, positions: _Positions) -> list[Drafts]:
        """At a temperature there are two: with new draws, and with the reply's tokens for draws."""
        probabilities = positions.probabilities
        kinds = (
            [probabilities.drawn(self._settings.seed, sample), probabilities.replayed()]
            if probabilities
            else [positions.hits]
        )
        return [walk(hits[:, : self._drafted], positions.loss_mask, sample) for hits in kinds]


def _nothing(size: int, part: np.ndarray) -> np.ndarray:
    """Below whatever a segment marks: no token, no hit and no probability."""
    return np.full((size, *part.shape[1:]), -1 if part.dtype.kind == "i" else 0, part.dtype)


@functools.lru_cache(32)
def _marker(objective: Objective, mesh: Mesh, sampling: Sampling) -> Any:
    """Kept, so that a process traces it once."""

    def mark(weights: Weights, frozen: Frozen, head: Array, row: Row[Array]) -> tuple[Totals, _Marks]:
        totals, (drafted, best) = objective.evaluate(weights, frozen, head, row)
        wanted = jnp.stack([jnp.roll(best, -step) for step in range(objective.steps)], axis=1)
        # The teacher at a position predicts the token that the next position holds.
        compared = row.loss_mask & jnp.roll(row.loss_mask, -1) & (jnp.diff(row.segment_ids, append=0) == 0)
        agreement = jnp.stack([(compared & (best == jnp.roll(row.token_ids, -1))).sum(), compared.sum()])
        probabilities, moments = None, jnp.zeros(3)
        if not sampling.greedy:
            probabilities, moments = _acceptance_probabilities(
                objective, frozen, head, row, drafted, compared, sampling
            )
        positions: Any = row.loss_mask, (drafted >= 0) & (drafted == wanted), probabilities
        marks: Any = row.segment_ids, _Positions(*positions), agreement, moments
        return jax.tree.map(lambda leaf: leaf[None], (totals, _Marks(*marks)))

    whole, by_device = PartitionSpec(), PartitionSpec(AXIS)
    specs = (whole, whole, whole, by_device)
    marked = jax.shard_map(mark, mesh=mesh, in_specs=specs, out_specs=by_device, check_vma=False)
    return jax.jit(marked, out_shardings=NamedSharding(mesh, whole), keep_unused=True)


def _acceptance_probabilities(
    objective: Objective,
    frozen: Frozen,
    whole_head: Float[Array, "vocab target"],
    row: Row[Array],
    drafted: Int[Array, "tokens steps"],
    compared: Bool[Array, "tokens"],
    sampling: Sampling,
) -> tuple[_Probabilities, Float[Array, "3"]]:
    """Also gives the sums for `Likelihood`, over the positions whose next token is `compared`."""
    tokens, steps = drafted.shape
    size = min(_CHUNK, tokens)
    supervised = jnp.flatnonzero(row.loss_mask, size=-(-tokens // size) * size, fill_value=tokens)
    # At each position: the draft tokens that are judged there, and the token that follows.
    asked = jnp.stack([*(jnp.roll(drafted[:, k], k) for k in range(steps)), jnp.roll(row.token_ids, -1)], 1)

    def judge(number: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        positions = take(supervised, number * size, size)
        logits = objective.teacher_logits(frozen, row, positions, whole_head.T)
        shares = jax.nn.softmax(truncated(logits, sampling))
        probabilities = jnp.take_along_axis(shares, jnp.maximum(at(asked, positions), 0), axis=1)
        expected = (shares**2).sum(-1)
        moments = jnp.stack([probabilities[:, -1], expected, (shares**3).sum(-1) - expected**2])
        sums = jnp.where(at(compared, positions), moments, 0).sum(-1)
        return carry[0].at[positions].set(probabilities[:, :-1], mode="drop"), carry[1] + sums

    start = jnp.zeros((tokens, steps)), jnp.zeros(3)
    judged, sums = jax.lax.fori_loop(0, -(-row.loss_mask.sum() // size), judge, start)
    of_drafted = jnp.stack([jnp.roll(judged[:, k], -k) for k in range(steps)], axis=1)
    return _Probabilities(row.token_ids, drafted, jnp.where(drafted >= 0, of_drafted, 0)), sums
