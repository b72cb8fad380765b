"""Several runs side by side: is more data worth it, and which drafter?

Samples differ more than drafters do, so differences are paired by held-out sample. That takes runs of one
target with the same held-out samples, which form a `Group`. A run is judged by its best validation.
"""

import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from jaxdraft import console, hub
from jaxdraft.decode.acceptance import Difference
from jaxdraft.drafters.config import DrafterConfig
from jaxdraft.drafters.families import config_in_manifest
from jaxdraft.export.names import public_name
from jaxdraft.report.card import drafter_name
from jaxdraft.report.charts import GREY, Chart, Line, Point, color
from jaxdraft.report.records import sound_metrics, validation_of, validations_in
from jaxdraft.report.templates import render
from jaxdraft.runs.folder import BUDGET, RUN, training_folder
from jaxdraft.runs.logs import Record
from jaxdraft.runs.results import Facts, Score, Verdict, best, read_scores

_COLUMNS = ("Run", "Drafter", "Distinct tokens", "Trained tokens", "Step", "Acceptance length")


@dataclass(frozen=True)
class Run:
    folder: Path
    name: str
    color: str
    config: DrafterConfig
    target: tuple[str, str]  # its name and fingerprint
    finished: bool
    facts: Facts | None  # A run of an earlier release has none, and no scores.
    scores: dict[int, Score]
    validation: Record  # the best one after step 0, if any

    @classmethod
    def read(cls, folder: Path, name: str, color: str) -> Self:
        run = training_folder(folder)
        manifest, scores = RUN.read(run), read_scores(run)
        target = manifest["target"]["name"], manifest.get(hub.FINGERPRINT, "")
        trained = [found for found in validations_in(sound_metrics(run)) if found["step"]]
        validation = validation_of(best(score for score in scores.values() if score.step), trained) or {}
        config, finished = config_in_manifest(manifest), (run / BUDGET).exists()
        return cls(folder, name, color, config, target, finished, Facts.of(run), scores, validation)

    @property
    def is_scored(self) -> bool:
        return bool(self.facts) and self.validation.get("step") in self.scores

    @property
    def best(self) -> Score:
        return self.scores[self.validation["step"]]

    @property
    def distinct_tokens(self) -> int:
        """A run may stop within its first epoch. A whole one leaves out a few tokens too."""
        assert self.facts
        trained = max(score.trained_tokens for score in self.scores.values())
        return trained if trained < 0.9 * self.facts.tokens else self.facts.tokens

    @property
    def kind(self) -> Hashable:
        """Runs of one kind differ only in their data and their recipe."""
        return self.config, self.facts and self.facts.start

    @property
    def drafter(self) -> str:
        start = self.facts.start if self.facts else None
        return self.config.title + (f" from {drafter_name(start)}" if start else "")

    def pairs_with(self, other: Self) -> bool:
        names, fingerprints = zip(self.target, other.target, strict=True)
        return np.array_equal(self.best.keys, other.best.keys) and hub.same_model(*names, *fingerprints)

    def cut_to(self, draft_tokens: int) -> Self:
        return replace(self, scores={step: each.drafting(draft_tokens) for step, each in self.scores.items()})

    def plain(self) -> dict[str, Any]:
        facts, found = vars(self.facts) if self.facts else {}, self.validation
        return {
            "run": str(self.folder),
            "family": self.config.family,
            "finished": self.finished,
            **{key: facts.get(key) for key in ("start", "data_share", "samples", "tokens")},
            "distinct_tokens": self.distinct_tokens if self.is_scored else facts.get("tokens"),
            "trained_tokens": self.best.trained_tokens if self.is_scored else None,
            **{key: found.get(key) for key in ("step", "acceptance_length", "interval")},
            "num_draft_tokens": len(found["accepted_per_position"]) if found else None,
        }

    def cells(self) -> list[str]:
        figures = self.plain()
        counts = (figures[key] for key in ("distinct_tokens", "trained_tokens", "step"))
        acceptance = "{acceptance_length:.3f} with {num_draft_tokens} draft tokens"
        return [
            self.name + ("" if self.finished else " (unfinished)"),
            self.drafter,
            *("-" if count is None else f"{count:,}" for count in counts),
            acceptance.format(**figures) if self.validation else "not validated yet",
        ]


@dataclass(frozen=True)
class Finding:
    question: str  # "data" or "drafter"
    run: Run
    baseline: Run

    @property
    def verdict(self) -> Verdict:
        difference = self.run.best.against(self.baseline.best)
        assert difference, "the two have the same samples"
        return Verdict(self.run.best, self.baseline.best, difference)

    def plain(self) -> dict[str, Any]:
        runs = {"run": str(self.run.folder), "baseline": str(self.baseline.folder)}
        verdict = self.verdict
        return {"question": self.question, **runs, **asdict(verdict.difference), "verdict": verdict.word}

    def text(self) -> str:
        run, baseline, verdict = self.run, self.baseline, self.verdict
        data = f"{run.distinct_tokens / baseline.distinct_tokens:.1f} times the"
        names = [run.name, baseline.name]
        if self.question == "drafter":
            data, names = "as much", [f"{each.name} ({each.drafter})" for each in (run, baseline)]
        training = run.best.trained_tokens / baseline.best.trained_tokens
        than = "from" if verdict.word == "no different" else "than"
        return (
            f"With {data} data and {training:.1f} times the training, {names[0]} is {verdict.word} {than} "
            f"{names[1]}: {verdict.difference.text()}."
        )


@dataclass(frozen=True)
class Group:
    """Runs that can be paired, all cut to one number of draft tokens. The first is the baseline."""

    runs: list[Run]
    differences: dict[tuple[Path, int], Difference | None]  # from the baseline's best, by folder and step

    @classmethod
    def of(cls, runs: list[Run]) -> Self:
        runs = [run.cut_to(min(each.best.num_draft_tokens for each in runs)) for run in runs]
        baseline = runs[0].best
        differences = {
            (run.folder, step): score.against(baseline)
            for run in runs
            for step, score in run.scores.items()
            if score is not baseline and np.array_equal(score.keys, baseline.keys)
        }
        return cls(runs, differences)

    @property
    def baseline(self) -> Run:
        return self.runs[0]

    @property
    def title(self) -> str:
        score, target = self.baseline.best, public_name(self.baseline.target[0]).removeprefix("./")
        return f"{target} on {len(score.keys):,} held-out samples, with {score.num_draft_tokens} draft tokens"

    def difference(self, run: Run, score: Score) -> Difference | None:
        return self.differences.get((run.folder, score.step))

    def findings(self) -> Iterator[Finding]:
        for runs in self._by_amount():
            yield from (Finding("data", more, less) for less, more in itertools.pairwise(runs))
        for runs in _grouped(self.runs, lambda run: run.distinct_tokens):
            leader, *others = _best_of_each(runs, lambda run: run.kind)
            yield from (Finding("drafter", leader, other) for other in others)

    def table(self) -> list[list[str]]:
        paired = ((run, self.difference(run, run.best)) for run in self.runs)
        rows = [[*run.cells(), found.text() if found else ""] for run, found in paired]
        return _without_empty_columns([[*_COLUMNS, f"Against {self.baseline.name}"], *rows])

    def remarks(self) -> Iterator[str]:
        draft_tokens = self.baseline.best.num_draft_tokens
        if any(len(run.validation["accepted_per_position"]) > draft_tokens for run in self.runs):
            yield (
                f"Differences and charts count only the first {draft_tokens} tokens of a draft. "
                "The command jaxdraft speedup tells whether the later ones pay."
            )
        findings = list(self.findings())
        yield from (finding.text() for finding in findings)
        if any(finding.verdict.word == "no different" for finding in findings):
            yield "No different means that the interval holds 0. More held-out samples would narrow it."

    def charts(self) -> list[Chart]:
        title, level = "Acceptance length", (self.baseline.name, self.baseline.best.acceptance_length)
        trends = [
            Line("", [Point(run.distinct_tokens, run.best.acceptance_length) for run in runs], GREY)
            for runs in self._by_amount()
        ]
        bests, curves = [], []
        for run in self.runs:
            bests.append(Line(run.name, [self._point(run.distinct_tokens, run, run.best)], run.color))
            points = [self._point(score.trained_tokens, run, score) for score in run.scores.values()]
            curves.append(Line(run.name, points, run.color))
        by_data = Chart(f"{title} by data", "distinct tokens", trends + bests, level, log_x=True)
        by_training = Chart(f"{title} by training", "tokens trained on", curves, level)
        return [by_data, by_training] if len(self.runs) > 1 else [by_training]

    def plain(self, run: Run) -> dict[str, Any]:
        def paired(score: Score) -> dict[str, Any]:
            found = self.difference(run, score)
            return asdict(found) if found else {}

        curve = [
            {"step": step, "trained_tokens": score.trained_tokens}
            | {"acceptance_length": score.acceptance_length, **paired(score)}
            for step, score in run.scores.items()
        ]
        common = {"baseline": str(self.baseline.folder), "paired_draft_tokens": run.best.num_draft_tokens}
        return common | paired(run.best) | {"curve": curve}

    def _by_amount(self) -> Iterator[list[Run]]:
        """For each kind of run, the best at each amount of data, from the least."""
        for runs in _grouped(self.runs, lambda run: run.kind):
            leaders = _best_of_each(runs, lambda run: run.distinct_tokens)
            yield sorted(leaders, key=lambda run: run.distinct_tokens)

    def _point(self, x: float, run: Run, score: Score) -> Point:
        return paired_point(x, score, self.difference(run, score))


@dataclass(frozen=True)
class Comparison:
    runs: list[Run]
    groups: list[Group]

    @classmethod
    def of(cls, folders: Sequence[Path]) -> Self:
        runs = list(map(Run.read, folders, _names(folders), map(color, itertools.count())))
        groups: list[list[Run]] = []
        for run in (run for run in runs if run.is_scored):
            if members := next((members for members in groups if members[0].pairs_with(run)), None):
                members.append(run)
            else:
                groups.append([run])
        return cls(runs, [Group.of(members) for members in groups])

    def sections(self) -> Iterator[tuple[str, list[list[str]], list[str], list[Chart]]]:
        """A title, a table, remarks and charts."""
        apart = "The other runs have another target or other held-out samples, so they are not compared with"
        for group in self.groups:
            remarks = [f"{apart} {'these' if len(group.runs) > 1 else 'this one'}."] * (len(self.groups) > 1)
            yield group.title, group.table(), [*group.remarks(), *remarks], group.charts()
        if rows := [run.cells() for run in self.runs if not run.is_scored]:
            why = "These runs have no results for each held-out sample: they are too old, or not validated."
            yield "Not compared", [list(_COLUMNS), *rows], [why], []

    def plain(self) -> dict[str, Any]:
        unpaired = dict.fromkeys(("baseline", "paired_draft_tokens", "difference", "difference_interval"))
        paired = {run.folder: group.plain(run) for group in self.groups for run in group.runs}
        return {
            "runs": [run.plain() | unpaired | paired.get(run.folder, {"curve": []}) for run in self.runs],
            "findings": [finding.plain() for group in self.groups for finding in group.findings()],
        }

    def text(self) -> str:
        lines = []
        for title, table, remarks, _ in self.sections():
            rows = [[console.printable(cell) for cell in row] for row in table]
            widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
            lines += [f"{title}:", *(f"  {'  '.join(map(str.ljust, row, widths))}".rstrip() for row in rows)]
            lines += [*remarks, ""]
        return console.Lines(*lines)

    def page(self) -> str:
        return render("comparison.html", count=len(self.runs), sections=self.sections())


def paired_point(x: float, score: Score, difference: Difference | None) -> Point:
    """Its bar is the interval of the difference, so it clears the baseline's level if the two differ."""
    length = score.acceptance_length
    if not (difference and difference.difference_interval):
        return Point(x, length)
    low, high = (length + end - difference.difference for end in difference.difference_interval)
    return Point(x, length, (low, high))


def _grouped(runs: Iterable[Run], key: Callable[[Run], Hashable]) -> list[list[Run]]:
    groups: dict[Hashable, list[Run]] = {}
    for run in runs:
        groups.setdefault(key(run), []).append(run)
    return list(groups.values())


def _best_of_each(runs: Iterable[Run], key: Callable[[Run], Hashable]) -> list[Run]:
    """From the best down."""
    return [first for first, *_ in _grouped(sorted(runs, key=lambda run: -run.best.acceptance_length), key)]


def _without_empty_columns(table: list[list[str]]) -> list[list[str]]:
    columns = [column for column in zip(*table, strict=True) if any(column[1:])]
    return [list(row) for row in zip(*columns, strict=True)]


def _names(folders: Sequence[Path]) -> list[str]:
    """The shortest ends of their paths that tell them apart."""
    paths = [folder.resolve().parts[1:] for folder in folders]
    ends = (["/".join(parts[-count:]) for parts in paths] for count in itertools.count(1))
    return next(names for names in ends if len(set(names)) == len(set(paths)))
