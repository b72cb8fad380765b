"""`jaxdraft report`: a page on one run, or a comparison of several."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from jaxdraft import console, files
from jaxdraft.config.commands import ReportSettings
from jaxdraft.errors import UserError
from jaxdraft.jobs.export import refresh_card
from jaxdraft.report.comparison import Comparison
from jaxdraft.report.page import write_report
from jaxdraft.runs.folder import DRAFTER, REPORT, training_folder
from jaxdraft.train.drafters import OpenedDrafter, open_drafter

COMPARISON = "comparison.html"


def report(settings: ReportSettings) -> console.Result:
    """A job and its training folder are the same run."""
    named = {training_folder(folder).resolve(): folder for folder in settings.save_path}
    first, *others = folders = list(named.values())
    out = settings.out or first
    page = out if out.suffix == ".html" and not out.is_dir() else out / (COMPARISON if others else REPORT)
    if not others:
        report_on(first, page)
        figures = Comparison.of(folders).plain() if settings.json else {}
        return console.Result({"report": str(page)} | figures, console.printable(str(page)))
    comparison = Comparison.of(folders)
    files.write_text(page, comparison.page())
    text = console.Lines(comparison.text(), f"Report: {page}")
    return console.Result({"report": str(page)} | comparison.plain(), text)


def report_on(folder: Path, page: Path | None = None) -> None:
    """`folder` is a run's or a job's."""
    run = training_folder(folder)

    def weights(step: int | None) -> Mapping[str, Any]:
        with suppress(UserError):  # Without weights there are no timings, and the page says so.
            if (folder / DRAFTER).exists():
                return open_drafter(folder / DRAFTER).weights
            return open_drafter(run, step="auto" if step is None else str(step)).weights
        return {}

    write_report(run, folder, page, weights)


def refresh(source: str | Path, drafter: OpenedDrafter) -> None:
    """Brings the card and the report of a drafter up to date, after it was timed."""
    folder = Path(source).expanduser()
    try:
        refresh_card(folder, drafter)
        for place in {folder, folder.resolve().parent if folder.name == DRAFTER else folder}:
            if (place / REPORT).exists():
                report_on(place)
    except (UserError, OSError) as error:
        console.warn(f"the card or report of {source} keeps its old advice: {console.message_of(error)}")
