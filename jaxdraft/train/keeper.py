"""Keeps what has been trained: saves it when due and on an error, validates it, and never saves a state that
has diverged."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from jaxdraft import console, timing
from jaxdraft.data.timetable import Position
from jaxdraft.errors import UserError
from jaxdraft.models.parts import Weights
from jaxdraft.runs.checkpoint import Checkpoint, State
from jaxdraft.runs.divergence import Diverged, runaway_weight
from jaxdraft.runs.history import History, checkpoints_of
from jaxdraft.train.interrupt import Interruption, interruptible
from jaxdraft.train.monitor import Monitor
from jaxdraft.train.validation import Validator
from jaxdraft.train.validation_sets import ValidationSets


@dataclass
class Keeper:
    history: History
    frozen: Weights
    notes: dict[str, Any]  # for every checkpoint
    monitor: Monitor
    validator: Validator | ValidationSets | None
    steps_between_saves: int
    saved_step: int

    def keep(
        self, state: State, position: Position, validate: bool, final: bool, interruption: Interruption
    ) -> None:
        """A loss that has only just exploded may yet recover, so it ends only a `final` step."""
        if (explosion := self.monitor.losses.explosion) and not final:
            console.warn(f"step {position.step:,} is not saved, because {explosion}")
            return
        checkpoint = self._save(state, position)
        if validate:
            self._validate(checkpoint, state, interruption)
        else:
            self.history.conclude(checkpoint, None)

    def catch_up(self, checkpoint: Checkpoint, state: State) -> None:
        """Validates a checkpoint that an earlier start saved."""
        with interruptible() as interruption, self.guarding(lambda: None):
            self._validate(checkpoint, state, interruption)

    @timing.stage("validating")
    def _validate(self, checkpoint: Checkpoint, state: State, interruption: Interruption) -> None:
        figures = None
        if self.validator:
            validation = self.validator(state.weights, lambda: interruption.check(checkpoint.step))
            self.monitor.losses.see(validation.loss_per_step[0], checkpoint.step)
            if explosion := self.monitor.losses.explosion:
                raise explosion
            figures = self.monitor.validated(checkpoint.step, validation)
        self.history.conclude(checkpoint, figures)

    @contextmanager
    def guarding(self, state_to_save: Callable[[], State | None]) -> Iterator[None]:
        """However the block ends, no checkpoint is being written afterwards."""
        try:
            try:
                yield
            except Exception as error:
                if not isinstance(error, Diverged) and (state := state_to_save()):
                    self._rescue(state)
                raise
        except Diverged as diverged:
            raise self._disown(diverged) from None
        except BaseException:
            try:
                self.history.wait()
            except UserError as failure:
                console.warn(str(failure))
            raise
        with timing.stage("saving"):
            self.history.wait()

    @timing.stage("saving")
    def _save(self, state: State, position: Position) -> Checkpoint:
        if explosion := self.monitor.losses.explosion:
            raise explosion
        if sign := runaway_weight(state.weights):
            raise Diverged(sign, position.step)
        self.saved_step = position.step
        return self.history.save(state, self.frozen, position, self.notes | self.monitor.pruning.notes())

    def _rescue(self, state: State) -> None:
        """The steps after the last that changed the weights are left for the resumed run to try again."""
        with suppress(Exception):
            self.monitor.finish()
        if (position := self.monitor.trained).step <= self.saved_step:
            return
        try:
            self.history.conclude(self._save(state, position), None)
            self.history.wait()
        except Diverged:
            raise
        except Exception as failure:
            console.warn(f"step {position.step:,} could not be saved: {failure}")
        else:
            console.note(f"Saved step {position.step:,}. The same command resumes from there.")

    def _disown(self, diverged: Diverged) -> UserError:
        with suppress(UserError):
            self.history.wait()
        checkpoints = checkpoints_of(self.history.run)
        self.history.set_aside((each for each in checkpoints if each.step >= diverged.since), "diverged")
        sound = [each.step for each in checkpoints if each.step < diverged.since]
        resumes = f"resumes after step {sound[-1]:,}" if sound else "starts again"
        return UserError(
            f"Training has diverged: {diverged}. That state is not kept. With a lower --lr, the same command "
            f"{resumes}."
        )
