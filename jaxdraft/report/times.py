"""Where a whole job's time went, and what is likely to limit it."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from jaxdraft import timing
from jaxdraft.errors import UserError
from jaxdraft.runs.folder import PIPELINE, TRAINING
from jaxdraft.runs.metrics import Record

WAITING = "waiting for data"
_MENDS = {
    "preparing": "This is work for the CPU: reading and tokenizing. Prepared data can serve later runs.",
    "generating": "Try a higher --concurrency, more servers or a lower --max-new-tokens.",
    "starting the server": "It starts once a turn, so a larger --max-store-gib would shorten it.",
    "extracting": "Try a higher --concurrency, or more servers. In turns, each epoch extracts again.",
    "loading": "Each start reads its checkpoint and the target's ends. A longer run or turn hides that.",
    "compiling": "Compiled programs are kept for the next start, and a longer run hides the rest.",
    "training": "The devices are busy. More cards, a lower --ttt-keep or --matmul-dtype fp8 may shorten it.",
    WAITING: "Use a faster disk or --hidden-states-dtype int4; with --online, more servers.",
    "validating": "Validate less often with --checkpoint-steps, or on less with --train-data-ratio.",
    "saving": "Save less often with --checkpoint-steps, or to a faster disk.",
    "exporting": "It does not grow with the data.",
    "evaluating": "Fewer --prompts or a lower --max-new-tokens would shorten it.",
}


@dataclass(frozen=True)
class Times:
    seconds: dict[str, float]

    @classmethod
    def of(cls, run: Path, steps: list[Record]) -> "Times | None":
        """The logged steps tell which share of the training was waiting."""
        folders, run = [run], run.resolve()
        with suppress(UserError):
            if run.name == TRAINING and PIPELINE.holds(run.parent):
                folders.append(run.parent)
        seconds: dict[str, float] = {}
        for stage, spent in timing.seconds_by_stage(folders).items():
            seconds[stage] = spent
            if stage == "training" and (logged := sum(step["step_seconds"] for step in steps)):
                share = sum(step["step_seconds"] * step["data_wait_share"] for step in steps) / logged
                seconds |= {stage: spent * (1 - share), WAITING: spent * share}
        return cls(seconds) if seconds else None

    @property
    def total(self) -> float:
        return sum(self.seconds.values())

    @property
    def limit(self) -> str:
        return max(self.seconds, key=lambda stage: self.seconds[stage])

    @property
    def mend(self) -> str:
        return _MENDS[self.limit]
