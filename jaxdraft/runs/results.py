"""What a run was given, what each validation found in each held-out sample, and how that compares."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, Self

import numpy as np
from jaxtyping import Int, UInt64

from jaxdraft import console, files
from jaxdraft.decode.acceptance import Difference, Drafts, compare, on_common_prompts
from jaxdraft.errors import DamagedFile
from jaxdraft.runs.folder import RUN, SCORES

FACTS = "facts"  # their key in the manifest
_ORIGINAL = "start"


@dataclass(frozen=True)
class Facts:
    start: str | None  # the drafter that the run began as: a hub name or a path
    data_share: float
    samples: int  # this and the next two count each training sample once, after --data-share
    tokens: int
    supervised_tokens: int
    trained_tokens: int  # by the end of the schedule, with every epoch
    coverage: float  # the share of reply tokens that are in the draft vocabulary

    @classmethod
    def of(cls, run: Path) -> Self | None:
        """A run of an earlier release has none."""
        recorded = RUN.read(run).get(FACTS)
        return cls(**recorded) if recorded else None


@dataclass(frozen=True)
class Score:
    """One validation, on the set that decides the best checkpoint."""

    step: int
    trained_tokens: int  # up to this step
    loss: float
    keys: UInt64[np.ndarray, "samples"]  # of the samples' content, so the same in any run
    counts: Int[np.ndarray, "samples lengths"]  # a sample's drafts of which 0, 1... tokens were accepted

    @classmethod
    def of(
        cls, step: int, tokens: int, loss: float, drafts: Drafts, draft_tokens: int, keys: np.ndarray
    ) -> Self:
        """`keys` are those of all samples, by their numbers. Copies of a sample count as one."""
        own, rows = np.unique(keys[drafts.prompt], return_inverse=True)
        counts = np.zeros((len(own), draft_tokens + 1), int)
        np.add.at(counts, (rows, drafts.accepted), 1)
        return cls(step, tokens, loss, own, counts)

    @property
    def num_draft_tokens(self) -> int:
        return self.counts.shape[1] - 1

    @property
    def acceptance_length(self) -> float:
        return 1 + float(self.counts.sum(0) @ np.arange(self.num_draft_tokens + 1) / self.counts.sum())

    def drafting(self, draft_tokens: int) -> Self:
        """With its drafts cut to so many tokens, or filled up with ones that are rejected."""
        counts = np.zeros((len(self.keys), draft_tokens + 1), int)
        np.add.at(counts.T, np.minimum(np.arange(self.num_draft_tokens + 1), draft_tokens), self.counts.T)
        return replace(self, counts=counts)

    def drafts(self, draft_tokens: int | None = None) -> Drafts:
        """Of so many tokens. A draft's prompt is its sample's key, and its context is not known."""
        counts = self.drafting(draft_tokens or self.num_draft_tokens).counts
        rows, accepted = np.divmod(np.arange(counts.size).repeat(counts.ravel()), counts.shape[1])
        return Drafts(self.keys.view(np.int64)[rows], np.zeros_like(rows), accepted)

    def against(self, baseline: "Score") -> Difference | None:
        """On the samples and the draft tokens that both have. None if they share no sample."""
        common = min(self.num_draft_tokens, baseline.num_draft_tokens)
        ours, theirs = on_common_prompts(self.drafts(common), baseline.drafts(common))
        return compare(ours, theirs) if len(ours) else None

    def is_worse_than(self, baseline: "Score") -> bool:
        """By more than chance."""
        difference = self.against(baseline)
        return difference is not None and Verdict(self, baseline, difference).word == "worse"

    def write(self, run: Path, original: bool = False) -> None:
        """The `original` is a starting drafter before flags changed it."""
        record = vars(self) | {"keys": self.keys.tolist(), "counts": self.counts.tolist()}
        files.write_json(
            run / SCORES / f"{_ORIGINAL if original else self.step}.json", files.with_checksum(record)
        )

    @classmethod
    def read(cls, path: Path) -> Self | None:
        try:
            record = files.verified(files.read_json(path), path)
        except DamagedFile as error:
            console.warn(f"{error} It is left out.")
            return None
        record["keys"], record["counts"] = np.array(record["keys"], np.uint64), np.array(record["counts"])
        return cls(**record)


@dataclass(frozen=True)
class Verdict:
    """On a fine-tune's step, against its start."""

    score: Score
    start: Score
    difference: Difference

    @property
    def word(self) -> Literal["better", "worse", "no different"]:
        low, high = self.difference.difference_interval or (0, 0)
        return "better" if low > 0 else "worse" if high < 0 else "no different"

    def text(self) -> str:
        samples, relation = len(self.score.keys), "from" if self.word == "no different" else "than"
        return (
            f"Step {self.score.step:,} is {self.word} {relation} the start: an acceptance length of "
            f"{self.score.acceptance_length:.3f} against {self.start.acceptance_length:.3f}, or "
            f"{self.difference.text()}, on "
            + (f"{samples:,} held-out samples." if samples > 1 else "one held-out sample, which is too few.")
        )


def read_scores(run: Path) -> dict[int, Score]:
    """By step, in order. A run of an earlier release has none, and a damaged one is left out."""
    return {step: score for step, path in _score_files(run) if (score := Score.read(path))}


def read_start(run: Path) -> Score | None:
    """A fine-tune's starting drafter as it came. That is step 0, unless flags changed it."""
    paths = (run / SCORES / f"{name}.json" for name in (_ORIGINAL, 0))
    return next((Score.read(path) for path in paths if path.exists()), None)


def forget_scores(run: Path, after: int) -> None:
    """They belong to steps that will be done again."""
    for step, path in _score_files(run):
        if step > after:
            path.unlink()


def against_start(run: Path, step: int | None = None) -> Verdict | None:
    """Of this step, or else of the best that was trained. None unless it and the start were validated."""
    scores, start = read_scores(run), read_start(run)
    score = best(each for each in scores.values() if each.step) if step is None else scores.get(step)
    if start and score and (difference := score.against(start)):
        return Verdict(score, start, difference)
    return None


def best(scores: Iterable[Score]) -> Score | None:
    """By acceptance length, and then by loss."""
    return max(scores, key=lambda score: (score.acceptance_length, -score.loss, score.step), default=None)


def last_unless_worse(scores: Sequence[Score]) -> Score | None:
    """Or else the best. That is often so by chance, and the last has had the whole schedule."""
    top = best(scores)
    return top and (top if scores[-1].is_worse_than(top) else scores[-1])


def _score_files(run: Path) -> list[tuple[int, Path]]:
    return sorted((int(path.stem), path) for path in (run / SCORES).glob("*.json") if path.stem.isdecimal())
