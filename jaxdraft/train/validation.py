"""Whether a target that samples would accept each guess, from the teacher's probabilities.

A greedy guess is accepted if the target draws it. A reply that was sampled in the same way holds those very
draws, and the next guess is judged after the token that was drawn, so replaying it is exact. For any other
reply the draw is made anew. The next guess is then judged after the stored token, which may be another one.

A drafter's loss on stored features, and the acceptance that an engine would see on the same replies.

Validation on several sets, each with figures of its own.
"""

import copy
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
from jaxdraft.data.dataset import FeatureSet, Skips
from jaxdraft.data.packing import pack, seeded
from jaxdraft.data.schedule import cut_for_rows, microbatches
from jaxdraft.decode.acceptance import Acceptance, Drafts, summarize, walk
from jaxdraft.decode.sampling import truncated
from jaxdraft.devices.programs import compile_for
from jaxdraft.drafters.config import DrafterConfig, cast_weights
from jaxdraft.drafters.families import family_of
from jaxdraft.drafters.objective import Frozen, Objective, Totals
from jaxdraft.errors import UserError
from jaxdraft.models.layers import Weights
from jaxdraft.ops.products import product
from jaxdraft.ops.slices import add, at, take
from jaxdraft.sharding import AXIS
from jaxdraft.train.loader import feed

# Truncating holds several arrays of this many places by the whole vocabulary.
_CHUNK = 256
# Replies pass for the teacher's draws within so many standard errors, and this share for rounded states.
_ERRORS, _ROUNDING = 3.5, 0.01


class AcceptanceProbabilities(NamedTuple):
    """For each place of a row, or of one shifted sample."""

    token_ids: Int[Any, "tokens"]
    drafted: Int[Any, "tokens steps"]  # -1 where nothing counts
    of_drafted: Float[Any, "tokens steps"]  # the teacher's probability of guess k, k places on

    def replayed(self) -> Bool[np.ndarray, "tokens steps"]:
        """A sample's hits, if its own tokens are the target's draws."""
        return (self.drafted >= 0) & (self.drafted == self._ahead(np.append(self.token_ids[1:], -1), -1))

    def drawn(self, seed: int, sample: int) -> Bool[np.ndarray, "tokens steps"]:
        """A sample's hits with new draws. Every drafter meets the same luck at a place."""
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


def acceptance_probabilities(
    objective: Objective,
    frozen: Frozen,
    whole_head: Float[Array, "vocab target"],
    row: Row[Array],
    drafted: Int[Array, "tokens steps"],
    compared: Bool[Array, "tokens"],
    sampling: Sampling,
) -> tuple[AcceptanceProbabilities, Float[Array, "3"]]:
    """Also gives the sums for `Likelihood`, over the places whose next token is `compared`."""
    tokens, steps = drafted.shape
    size = min(_CHUNK, tokens)
    supervised = jnp.flatnonzero(row.loss_mask, size=-(-tokens // size) * size, fill_value=tokens)
    # At each place: the guesses that are judged there, and the token that follows.
    asked = jnp.stack([*(jnp.roll(drafted[:, k], k) for k in range(steps)), jnp.roll(row.token_ids, -1)], 1)

    def judge(number: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        places = take(supervised, number * size, size)
        logits = product(objective.teacher_input(frozen, row, places), whole_head.T, jnp.float32)
        shares = jax.nn.softmax(truncated(logits, sampling))
        chances = jnp.take_along_axis(shares, jnp.maximum(at(asked, places), 0), axis=1)
        expected = (shares**2).sum(-1)
        moments = jnp.stack([chances[:, -1], expected, (shares**3).sum(-1) - expected**2])
        sums = jnp.where(at(compared, places), moments, 0).sum(-1)
        return carry[0].at[places].set(chances[:, :-1], mode="drop"), carry[1] + sums

    start = jnp.zeros((tokens, steps)), jnp.zeros(3)
    judged, sums = jax.lax.fori_loop(0, -(-row.loss_mask.sum() // size), judge, start)
    of_drafted = jnp.stack([jnp.roll(judged[:, k], -k) for k in range(steps)], axis=1)
    return AcceptanceProbabilities(row.token_ids, drafted, jnp.where(drafted >= 0, of_drafted, 0)), sums


# Greedy replies agree with the teacher everywhere but at near ties, which stored states' rounding can flip.
_GREEDY_AGREEMENT = 0.97
# Validation makes logits over the whole vocabulary, and gains nothing from larger chunks.
_LARGEST_CHUNK = 1024


@dataclass(frozen=True)
class Validation:
    loss: float
    loss_per_step: list[float]
    confidence_loss: float | None  # of a drafter that predicts its own acceptance
    supervised_per_step: list[int]
    teacher_agreement: float  # the share of reply tokens that are the teacher's best
    acceptance: Acceptance | None  # None if no reply has two tokens
    drafts: Drafts
    sampling: Sampling
    likelihood: Likelihood | None  # None if the sampling is greedy

    @property
    def exact(self) -> bool:
        """An engine drafts on the target's own output, so only replies that it wrote so replay exactly."""
        return self.likelihood.fits if self.likelihood else self.teacher_agreement >= _GREEDY_AGREEMENT

    def plain(self) -> dict[str, Any]:
        names = ("loss", "loss_per_step", "confidence_loss", "supervised_per_step", "teacher_agreement")
        fields = {name: value for name in names if (value := getattr(self, name)) is not None}
        if likelihood := self.likelihood:
            fields |= {"teacher_probability": likelihood.found, "expected_probability": likelihood.expected}
        if self.acceptance is None:
            return fields
        drafted = len(self.acceptance.accepted_per_position)
        return fields | {"exact": self.exact, "num_draft_tokens": drafted} | self.acceptance.plain()

    def headline(self) -> str:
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


class _Places(NamedTuple):
    """Of a row, or of one shifted sample."""

    loss_mask: Bool[np.ndarray, "tokens"]
    hits: Bool[np.ndarray, "tokens steps"]  # in greedy decoding
    chances: AcceptanceProbabilities | None


class _Marks(NamedTuple):
    segment_ids: Int[np.ndarray, "tokens"]
    places: _Places
    agreement: Int[np.ndarray, "2"]  # reply tokens that are the teacher's best, and all that were compared
    likelihood: Float[np.ndarray, "3"]  # the sums for `Likelihood`


def _nothing(size: int, part: np.ndarray) -> np.ndarray:
    """Below whatever a piece marks: no token, no hit and no chance."""
    return np.full((size, *part.shape[1:]), -1 if part.dtype.kind == "i" else 0, part.dtype)


def validation_rows(
    settings: StepSettings, config: DrafterConfig, features: FeatureSet, samples: np.ndarray, skips: Skips
) -> RowReader:
    """The same rows each time."""
    deep = settings.as_settings(RowSettings, ttt_steps=_depth(settings))
    pieces, random = cut_for_rows(features.index, samples, deep, config.reach), seeded(0)
    rows = pack(pieces, np.arange(len(pieces)), deep.total_seq_len, deep.batch_size, random)
    return RowReader(features, rows, config.vocab_size, skips)


def _depth(settings: StepSettings) -> int:
    """As many steps as the loss and the drafts need."""
    return max(settings.ttt_steps, settings.num_draft_tokens or 1)


@dataclass(frozen=True)
class Validator:
    settings: StepSettings
    objective: Objective
    mesh: Mesh
    reader: RowReader
    head: Float[np.ndarray, "vocab target"]  # in the type to compute in
    frozen: Frozen
    sampling: Sampling

    @classmethod
    def of(
        cls,
        settings: StepSettings,
        objective: Objective,
        mesh: Mesh,
        reader: RowReader,
        head: np.ndarray,
        frozen: Frozen,
        sampling: Sampling = GREEDY,
    ) -> Self:
        """`reader` has the rows of `validation_rows`."""
        steps, chunk_size = _depth(settings), min(objective.chunk_size, -(-_LARGEST_CHUNK // objective.width))
        objective = dataclasses.replace(objective, steps=steps, chunk_size=chunk_size)
        head = np.ascontiguousarray(head, frozen.teacher_head.dtype)
        return cls(settings, objective, mesh, reader, head, frozen, sampling)

    @functools.cached_property
    def program(self) -> Compiled:
        """A run asks for it before step 1, to see that validation compiles and fits."""
        given = functools.partial(jax.ShapeDtypeStruct, dtype=self.head.dtype, sharding=self._whole)
        shapes = family_of(self.objective.config).weight_shapes(self.objective.config)
        copy = {name: given(shape) for name, shape in shapes.items() if name not in self.frozen.weights}
        layout = row_layout(self.settings.total_seq_len * self.mesh.size, self.reader.features.info)
        by_device = NamedSharding(self.mesh, PartitionSpec(AXIS))
        rows = Row(*(jax.ShapeDtypeStruct(*part, sharding=by_device) for part in layout))
        marker = _marker(self.objective, self.mesh, self.sampling)
        lowered = marker.lower(copy, self.frozen, given(self.head.shape), rows)
        return compile_for(self.mesh.devices.flat[0].platform, lowered)

    def __call__(self, weights: Weights, before_round: Callable[[], None] = lambda: None) -> Validation:
        sums: Any = (jax.device_get(self.objective.no_totals()), np.zeros(2, int), np.zeros(3))
        sums = jax.tree.map(lambda zeros: zeros.astype(np.float64 if zeros.dtype.kind == "f" else int), sums)
        walks: list[list[Drafts]] = []
        split: dict[int, _Places] = {}
        for number, totals, marks in self._rows(weights, before_round):
            sums = add(sums, (totals, marks.agreement, marks.likelihood))
            walks += [self._walks(*sample) for sample in self._whole_samples(number, marks, split)]
        walks += [self._walks(*sample) for sample in split.items()]
        totals, (agreeing, compared), moments = sums
        totals = jax.tree.map(lambda sums: sums[: self.settings.ttt_steps] if sums.ndim else sums, totals)
        if not totals.targets[0]:
            raise UserError("Every sample to evaluate was skipped, for the reasons above.")
        likelihood = None if self.sampling.greedy else Likelihood.of(moments, int(compared))
        joined = Drafts.join(kinds[1 if likelihood and likelihood.fits else 0] for kinds in walks)
        acceptance = summarize(joined, self._drafted) if len(joined) else None
        figures, agreement = self.objective.figures(totals), float(agreeing / max(compared, 1))
        losses = figures["loss"], figures["loss_per_step"], figures.get("confidence_loss")
        return Validation(
            *losses, totals.targets.tolist(), agreement, acceptance, joined, self.sampling, likelihood
        )

    @property
    def _drafted(self) -> int:
        return self.settings.num_draft_tokens or self.objective.steps

    def _rows(
        self, weights: Weights, before_round: Callable[[], None]
    ) -> Iterator[tuple[int, Totals, _Marks]]:
        # These two are on the devices only for as long as the step's gradients are not.
        copy = jax.jit(cast_weights, static_argnums=1, out_shardings=self._whole)(weights, self.head.dtype)
        head = jax.make_array_from_callback(self.head.shape, self._whole, lambda _: self.head)
        numbers = microbatches(np.arange(len(self.reader.plan)), self.mesh.size)
        fed = feed(self.reader, numbers, self.mesh, self.settings.prefetch_gib)
        with closing(fed), console.progress("evaluating", len(numbers)) as advance:
            for in_round in numbers.tolist():
                before_round()
                results = jax.device_get(self.program(copy, self.frozen, head, next(fed)))
                for device, number in enumerate(in_round):
                    if number != NO_ROW:
                        yield number, *jax.tree.map(lambda leaf, device=device: leaf[device], results)
                advance()

    def _whole_samples(
        self, number: int, marks: _Marks, split: dict[int, _Places]
    ) -> Iterator[tuple[int, _Places]]:
        """The pieces of a split sample are gathered in `split`, to be walked once they are whole."""
        pieces, lengths = self.reader.plan.row(number), self.reader.features.index.lengths
        for piece, (sample, start) in enumerate(
            zip(pieces.sample.tolist(), pieces.start.tolist(), strict=True)
        ):
            chosen, size = np.flatnonzero(marks.segment_ids == piece + 1), lengths[sample] - 1
            places = jax.tree.map(operator.itemgetter(chosen), marks.places)
            if len(chosen) == size:
                yield sample, places
                continue
            if sample not in split:
                split[sample] = jax.tree.map(functools.partial(_nothing, size), places)
            for gathered, part in zip(jax.tree.leaves(split[sample]), jax.tree.leaves(places), strict=True):
                stretch = gathered[start : start + len(chosen)]
                np.maximum(stretch, part, out=stretch)

    def _walks(self, sample: int, places: _Places) -> list[Drafts]:
        """At a temperature there are two: with new draws, and with the reply's tokens for draws."""
        chances = places.chances
        kinds = [chances.drawn(self.settings.seed, sample), chances.replayed()] if chances else [places.hits]
        return [walk(hits[:, : self._drafted], places.loss_mask, sample) for hits in kinds]

    @property
    def _whole(self) -> NamedSharding:
        return NamedSharding(self.mesh, PartitionSpec())


@functools.lru_cache(32)
def _marker(objective: Objective, mesh: Mesh, sampling: Sampling) -> Any:
    """Kept, so that a process traces it once."""

    def mark(weights: Weights, frozen: Frozen, head: Array, row: Row[Array]) -> tuple[Totals, _Marks]:
        totals, (drafted, best) = objective.evaluate(weights, frozen, head, row)
        wanted = jnp.stack([jnp.roll(best, -step) for step in range(objective.steps)], axis=1)
        # The teacher at a place predicts the token that the next place holds.
        compared = row.loss_mask & jnp.roll(row.loss_mask, -1) & (jnp.diff(row.segment_ids, append=0) == 0)
        agreement = jnp.stack([(compared & (best == jnp.roll(row.token_ids, -1))).sum(), compared.sum()])
        chances, moments = None, jnp.zeros(3)
        if not sampling.greedy:
            chances, moments = acceptance_probabilities(
                objective, frozen, head, row, drafted, compared, sampling
            )
        places: Any = row.loss_mask, (drafted >= 0) & (drafted == wanted), chances
        marks: Any = row.segment_ids, _Places(*places), agreement, moments
        return jax.tree.map(lambda leaf: leaf[None], (totals, _Marks(*marks)))

    whole, by_device = PartitionSpec(), PartitionSpec(AXIS)
    specs = (whole, whole, whole, by_device)
    marked = jax.shard_map(mark, mesh=mesh, in_specs=specs, out_specs=by_device, check_vma=False)
    return jax.jit(marked, out_shardings=NamedSharding(mesh, whole), keep_unused=True)


@dataclass(frozen=True)
class Validations(Validation):
    """The figures of the first set, which decide the best checkpoint, and those of all sets by name."""

    sets: dict[str, Validation]

    def plain(self) -> dict[str, Any]:
        sets = {name: each.plain() for name, each in self.sets.items()}
        return next(iter(sets.values())) | {"sets": sets}

    def headline(self) -> str:
        return "; ".join(f"on {name}: {each.headline()}" for name, each in self.sets.items())


@dataclass(frozen=True)
class ValidationSets:
    validators: dict[str, Validator]

    @classmethod
    def of(cls, first: Validator, readers: Mapping[str, RowReader]) -> Self:
        """All share the program and the head of `first`."""
        _ = first.program
        validators = {name: copy.copy(first) for name in readers}
        for name, validator in validators.items():
            object.__setattr__(validator, "reader", readers[name])
        return cls(validators)

    def __call__(self, weights: Weights, before_round: Callable[[], None] = lambda: None) -> Validation:
        sets = {name: validator(weights, before_round) for name, validator in self.validators.items()}
        return Validations(**vars(next(iter(sets.values()))), sets=sets)
