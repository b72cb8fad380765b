"""Takes the rows of a step through the compiled programs."""

from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass

import numpy as np
from jaxtyping import Array, Int

from jaxdraft import timing
from jaxdraft.data.example import FeatureInfo
from jaxdraft.data.rows import Row, RowReader
from jaxdraft.data.timetable import rounds
from jaxdraft.drafters.objective import Frozen
from jaxdraft.models.parts import Weights
from jaxdraft.train.feed import feed
from jaxdraft.train.memory import Compiled, compile_to_fit
from jaxdraft.train.step import Programs, Step, Sums


@dataclass
class Stepper:
    step: Step
    programs: dict[int, Programs]  # by row length
    frozen: Frozen
    reader: RowReader
    prefetch_gib: float
    # Compiles the programs for another `keep`. Without it the step stays as it is, for timing.
    recompile: Callable[[float], dict[int, Programs]] | None = None

    def is_narrower_than(self, keep: float) -> bool:
        return self.recompile is not None and self.step.objective.keep < keep

    @timing.stage("compiling")
    def widen(self, keep: float) -> None:
        assert self.recompile is not None
        self.programs.update(self.recompile(keep))
        self.step = self.step.keeping(keep)

    def feed(self, steps: Iterable[Int[np.ndarray, "rows"]]) -> closing[Generator[Row[Array], None, None]]:
        mesh = self.step.mesh
        numbers = np.concatenate([rounds(rows, mesh.size) for rows in steps])
        return closing(feed(self.reader, numbers, mesh, self.prefetch_gib))

    def programs_for(self, rows: Int[np.ndarray, "rows"]) -> Programs:
        return self.programs[self.reader.plan.lengths[rows[0]]]

    def sums(
        self,
        weights: Weights,
        rows: Int[np.ndarray, "rows"],
        fed: Iterator[Row[Array]],
        queued: Callable[[Array], object],
    ) -> Sums:
        """`queued` gets something of each round to wait on. It must wait for that round or the one before,
        or rows would pile up on the devices."""
        begin, accumulate, _ = self.programs_for(rows)
        by_step = self.step.objective.step_weights(self.reader.plan.select(rows).targets.sum(0))
        copy, sums = begin(weights)
        for numbers in rounds(rows, self.step.mesh.size):
            sums, done = accumulate(sums, copy, self.frozen, next(fed), numbers, by_step)
            queued(done)
        return sums


def recompiled(compiled: list[Compiled], info: FeatureInfo, free: float, keep: float) -> dict[int, Programs]:
    """Each row length keeps its chunks, which were sized for the exact step."""
    wider = (compile_to_fit(each.step.keeping(keep), each.row_length, info, free, False) for each in compiled)
    return {each.row_length: each.programs for each in wider}
