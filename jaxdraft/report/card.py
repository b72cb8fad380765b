"""The model card of an export: what the drafter is, what it learned from and reached, and how to serve it."""

import html
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import yaml

from jaxdraft import console, hub
from jaxdraft.config.commands import DRAFT_TOKEN_COST
from jaxdraft.credentials import redact
from jaxdraft.decode.speedup import Recommendation
from jaxdraft.drafters import llama_cpp
from jaxdraft.drafters.config import LM_HEAD, DrafterConfig
from jaxdraft.drafters.engines import ExportFormat, Serving
from jaxdraft.drafters.families import serving_of
from jaxdraft.export.names import public_name
from jaxdraft.export.timings import recommendation_for
from jaxdraft.models.architecture import TargetConfig
from jaxdraft.runs.folder import DRAFTER, TRAINING
from jaxdraft.runs.results import Facts, against_start, read_scores

CARD = "README.md"
SERVING = "\n## Serving\n"
FOLDERS = "In these commands, a name that starts with ./ stands for that folder's path."

_MARKUP = re.compile(r"[\\`*\[\]|~#$]|(?<![^\W_])_|_(?![^\W_])")  # Within a word, _ is plain.
# The usual ones among the hub's identifiers. It refuses a card whose `license` it does not know.
_HUB_LICENSES = re.compile(
    r"apache-2\.0|mit|isc|mpl-2\.0|bsd(-[23]-clause)?|l?gpl|gpl-2\.0|lgpl-2\.1|[al]?gpl-3\.0|unlicense"
    r"|cc0-1\.0|cc-by(-nc)?(-sa|-nd)?-4\.0|openrail(\+\+)?|llama(2|3|3\.[123]|4)|gemma|unknown|other"
)


@dataclass(frozen=True)
class Measured:
    """An acceptance length, as the card states it."""

    length: float
    rates: Sequence[float]  # the shares of drafts whose first 1, 2... tokens were all accepted
    method: str  # how it was measured, as a sentence
    interval: Sequence[float] | None = None
    draft_cost: float = DRAFT_TOKEN_COST  # as `eval` assumed it

    @classmethod
    def of(cls, figures: dict[str, Any], method: str = "") -> Self:
        """From what `eval --json` prints."""
        rates = [count / figures["num_drafts"] for count in figures["accepted_per_position"]]
        cost = figures.get("assumed_draft_token_cost")
        cost = cost if isinstance(cost, int | float) else DRAFT_TOKEN_COST
        return cls(figures["acceptance_length"], rates, method, figures["interval"], cost)

    @classmethod
    def from_validation(cls, validation: dict[str, Any]) -> Self | None:
        if "acceptance_length" not in validation:
            return None
        method = (
            "Predicted from the stored features of held-out samples: the target's own greedy replies."
            if validation["exact"]
            else "An estimate from the stored features of held-out samples. They are not the target's own "
            "greedy replies, so an engine's figure will differ."
        )
        return cls.of(validation, method)

    def markdown(self) -> str:
        interval = " (95%: {:.2f} to {:.2f})".format(*self.interval) if self.interval else ""
        return (
            f"Acceptance length **{self.length:.2f}**{interval} with {len(self.rates)} draft tokens. "
            f"{_text(self.method)}\n\n"
            f"Accepted by draft position: {', '.join(f'{rate:.1%}' for rate in self.rates)}."
        )


def drafter_name(source: str) -> str:
    """Its public name, with that of its job if it is in one, since every job has these two folders."""
    path = Path(source)
    if path.is_absolute() and path.name in (DRAFTER, TRAINING) and (path.parent / TRAINING).is_dir():
        return f"{public_name(str(path.parent))}/{path.name}"
    return public_name(source)


def history_of(run: Path, step: int | None) -> Iterator[str]:
    """Sentences on the weights of this step. A run of an earlier release has none."""
    if not (facts := Facts.of(run)):
        return
    yield f"Fine-tuned from {drafter_name(facts.start)}." if facts.start else "Trained from scratch."
    yield (
        f"The training data has {facts.samples:,} samples with {facts.tokens:,} distinct tokens, "
        f"{facts.supervised_tokens:,} of them in replies. The draft vocabulary covers {facts.coverage:.1%} "
        "of the replies' tokens."
    )
    if step and (score := read_scores(run).get(step)):
        yield f"By step {step:,}, it was trained on {score.trained_tokens:,} tokens, counting repeats."
    if verdict := against_start(run, step or None):
        yield verdict.text()
        if step == 0:
            yield "So the drafter keeps the weights of its start."


def advice_for(
    config: DrafterConfig,
    target: TargetConfig,
    weights: Callable[[], Mapping[str, Any]],
    acceptance: Measured | None,
) -> Recommendation:
    rates, cost = (acceptance.rates, acceptance.draft_cost) if acceptance else ((), DRAFT_TOKEN_COST)
    return recommendation_for(config, target.name, weights, rates, cost)


def speed_table(advice: Recommendation) -> list[tuple[str, ...]]:
    """A heading and its rows, if a server was timed."""
    if not (speedups := advice.speedups):
        return []
    table: list[tuple[str, ...]] = [("Requests in flight", "Draft tokens", "Speed-up of decoding")]
    for requests in sorted(speedups.draft_costs):
        speedup = "none"
        if tokens := speedups.best(requests):
            estimate = "extrapolated" if speedups.is_extrapolated(requests, tokens) else "predicted"
            source = "timed" if tokens in speedups.timed else estimate
            speedup = f"{speedups.at(requests, tokens):.2f}, {source}"
        table.append((str(requests), str(tokens), speedup))
    return table


def trained_weights(manifest: dict[str, Any]) -> list[str]:
    return [LM_HEAD] if manifest.get("settings", {}).get("train_lm_head") else []


def shared_serving(
    config: DrafterConfig, target: TargetConfig, export: Path, advice: Recommendation, own: Collection[str]
) -> Serving:
    """For a page that people share, so its commands name folders without their paths."""
    named = replace(target, name=public_name(target.name))
    serving = serving_of(config, named, public_name(str(export.resolve())), advice.draft_tokens, own)
    if advice.schedule:
        serving.follow(advice.schedule)
    return serving


def description(
    config: DrafterConfig,
    target: str,
    format: ExportFormat,
    history: Sequence[str],
    acceptance: Measured | None,
    license: str | None,
) -> str:
    """The card up to its `serving_section`."""
    metadata = ({"base_model": target} if hub.is_hub_name(target) else {}) | _license_keys(license)
    tags = [config.family, "speculative-decoding", "jaxdraft"]
    facts = {"Format": format} | config.facts() | ({"Licence": license} if license else {})
    return _joined(
        f"---\n{yaml.safe_dump(metadata | {'tags': tags}, default_flow_style=None)}---",
        f"# {config.title} drafter for {_text(target.removeprefix('./'))}",
        _table(list(facts.items())),
        "## Training" if history else "",
        " ".join(map(_text, history)),
        "## Acceptance",
        acceptance.markdown() if acceptance else "Not measured. `jaxdraft eval` measures it.",
    )


def serving_section(serving: Serving, format: ExportFormat, advice: Recommendation) -> str:
    commands = serving.commands(format) | llama_cpp.commands(serving, format)
    warnings = *serving.warnings(format), *llama_cpp.warnings(serving, format)
    return f"{SERVING}\n" + _joined(
        advice.text(),
        _table(speed_table(advice)),
        FOLDERS if commands else "",
        *(f"{engine}:\n\n```sh\n{command}\n```" for engine, command in commands.items()),
        *serving.remarks(format),
        "\n".join(f"- {warning}" for warning in warnings),
    )


def _license_keys(license: str | None) -> dict[str, str]:
    if not license:
        return {}
    name = "-".join(re.findall(r"[a-z0-9.+]+", license.lower()))
    if _HUB_LICENSES.fullmatch(name):
        return {"license": name}
    return {"license": "other", "license_name": name.replace("+", "") or "other"}


def _joined(*blocks: str) -> str:
    return "\n\n".join(filter(None, blocks)) + "\n"


def _table(rows: Sequence[Sequence[str]]) -> str:
    lines = [[_text(cell) for cell in row] for row in rows]
    rule = [["---"] * len(heading) for heading in lines[:1]]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (*lines[:1], *rule, *lines[1:]))


def _text(words: str) -> str:
    """For the middle of a line of Markdown."""
    return html.escape(_MARKUP.sub(r"\\\g<0>", console.printable(redact(words))), quote=False)
