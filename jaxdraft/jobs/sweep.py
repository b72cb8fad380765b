"""The timings of `jaxdraft speedup`: one server at a time, plain and then with the drafter.

Each is stored as it ends, and a server starts only if one of its timings is missing.
"""

import dataclasses
import functools
import hashlib
import itertools
import json
import shlex
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, TypeVar

from jaxdraft import console, files, hub
from jaxdraft.backends.client import Server
from jaxdraft.backends.engine import Command
from jaxdraft.backends.engines import parse_command
from jaxdraft.backends.measure import count_drafts
from jaxdraft.backends.process import check_command, managed_server
from jaxdraft.backends.steps import StepTimer
from jaxdraft.config.speedup import STEP_NOISE, SpeedupSettings, fall_in
from jaxdraft.credentials import redact
from jaxdraft.data.dataset import Skips
from jaxdraft.decode.speedup import (
    ByRequests,
    Speedups,
    acceptance_length,
    fit_draft_costs,
    interpolate,
    recommend,
)
from jaxdraft.errors import DamagedFile, UserError
from jaxdraft.export.timings import digest_of, keep_speedups
from jaxdraft.jobs.report import refresh
from jaxdraft.jobs.served import ServedDrafter
from jaxdraft.models.hf_config import with_generation_config
from jaxdraft.text.chat import open_chat
from jaxdraft.text.transcript import read_prompts
from jaxdraft.train.drafters import open_drafter

_USUAL_REQUESTS = (1, 2, 4, 8, 16, 32)
_MOST_DRAFT_TOKENS = 5

Value = TypeVar("Value")


def sweep(settings: SpeedupSettings) -> tuple[Speedups, Path, str | None]:
    """Returns the speed-ups, the folder of the timings, and the command that serves a drafter best."""
    assert settings.server_command
    command = parse_command(settings.server_command)
    target, served = settings.target or command.model, None
    if settings.drafter:
        drafter = open_drafter(settings.drafter, target, boundaries=settings.target_layer_ids)
        target, served = drafter.target.name, ServedDrafter(settings.drafter, drafter)
    if not target:
        raise UserError("--server-command does not show which model it serves. Give that as --target.")
    most = _most_draft_tokens(settings, served)
    check_command(command, target)
    settings = with_generation_config(settings, target)
    chat, skips = open_chat(target, settings), Skips(settings.max_bad_share)
    assert settings.prompts
    read = read_prompts(settings.prompts, chat, skips, settings.subset, settings.split)
    prompts = [prompt.token_ids.tolist() for prompt in itertools.islice(read, settings.max_samples)]

    key = _key(settings, command, target, served, prompts)
    folder = settings.out or files.cache_folder() / "speedups" / key
    with files.locked(folder):
        timer = _Timer(settings, target, prompts, _Journal(folder / f"timings-{key}.json"))
        given = settings.given_step_ms()
        rows = sorted(set(settings.concurrencies or _USUAL_REQUESTS))
        step_ms = given or timer.plain(command.plain(), _plain_requests(rows, most))
        rows = rows if given else _within(rows, step_ms)
        if not served:
            return Speedups.supposing(settings, step_ms, rows), folder, None
        speedups = _with_drafter(timer, command, served, most, step_ms, rows)
    keep_speedups(served.drafter.config, target, served.drafter.weights, speedups)
    refresh(served.source, served.drafter)
    if not speedups.helps:
        return speedups, folder, None
    advice = recommend(speedups.rates, speedups)
    best = served.command(command, advice.draft_tokens, advice.schedule)
    return speedups, folder, redact(shlex.join(best.words))


def _with_drafter(
    timer: "_Timer", command: Command, served: ServedDrafter, most: int, step_ms: ByRequests, rows: list[int]
) -> Speedups:
    """The longest draft comes first, since its acceptance rates hold those of every shorter one."""

    def timed(length: int) -> tuple[list[float], ByRequests, ByRequests]:
        rates, drafting_ms = timer.drafting(served.command(command, length), length, step_ms, rows)
        return rates, drafting_ms, _timed_speedups(acceptance_length(rates), step_ms, drafting_ms)

    rates, drafting_ms, column = timed(most)
    costs = fit_draft_costs(step_ms, drafting_ms, most)
    block = served.drafter.config.draft_tokens
    speedups = Speedups(step_ms, tuple(rates), costs, block, {most: column}, command.follows_schedule)
    while untimed := {*timer.settings.check_draft_tokens, speedups.draft_tokens} - speedups.timed.keys():
        length = min(untimed)
        speedups = dataclasses.replace(speedups, timed={**speedups.timed, length: timed(length)[2]})
    return speedups


def _timed_speedups(length: float, step_ms: ByRequests, drafting_ms: ByRequests) -> dict[int, float]:
    """None is above the acceptance `length`, since a step that verifies is no shorter than a plain one."""
    ratios = {row: interpolate(step_ms, row) / ms for row, ms in drafting_ms.items()}
    if suspect := [str(row) for row, ratio in ratios.items() if ratio > STEP_NOISE]:
        console.warn(
            f"with {', '.join(suspect)} in flight, a step is much shorter with the drafter than without. So "
            "--step-ms is another server's, or the host was busy, and the speed-up is too high."
        )
    return {row: length * min(ratio, 1.0) for row, ratio in ratios.items()}


def _most_draft_tokens(settings: SpeedupSettings, served: ServedDrafter | None) -> int:
    if not served:
        return len(settings.acceptance_rates)
    block, checked = served.drafter.config.draft_tokens, settings.check_draft_tokens
    most = settings.num_draft_tokens or block or max((_MOST_DRAFT_TOKENS, *checked))
    if block and {most, *checked} != {block}:
        raise UserError(
            f"{served.source} drafts a block of {block} tokens, and is served whole. Leave out "
            "--num-draft-tokens and --check-draft-tokens."
        )
    if max(checked, default=0) >= (settings.num_draft_tokens or most + 1):
        raise UserError(f"--check-draft-tokens must lie below --num-draft-tokens, which is {most}.")
    return most


def _plain_requests(rows: list[int], most: int) -> list[int]:
    """The table's own, and powers of two up to the most tokens that a step verifies."""
    top = rows[-1] * (most + 1)
    return sorted({*rows, top, *(2**power for power in range(rows[0].bit_length(), top.bit_length()))})


def _within(rows: list[int], step_ms: ByRequests) -> list[int]:
    if len(step_ms) < 2:
        raise UserError(
            f"The server cannot run {2 * rows[0]} of these requests at once, so verifying cannot be timed. "
            "Lower --concurrencies, or give it more room, as with --max-num-seqs."
        )
    return [row for row in rows if row in step_ms]


def _key(
    settings: SpeedupSettings, command: Command, target: str, served: ServedDrafter | None, prompts: object
) -> str:
    """Of all that a timing depends on. The options include those of the engine's own config file."""
    drafter = served and (served.drafter.config, digest_of(served.drafter.weights))
    server = (command.words, command.options, settings.vllm_endpoint, hub.fingerprint(target))
    requests = (prompts, settings.sampling, settings.seed, settings.max_new_tokens)
    return hashlib.sha256(repr((server, drafter, requests)).encode()).hexdigest()[:16]


class _Journal:
    """Timings by name, in a file."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._stored: dict[str, Any] = {}
        if not path.exists():
            return
        try:
            self._stored = files.verified(files.read_json(path), path)
        except DamagedFile as error:
            console.warn(f"{error} All is timed again.")
        else:
            written = time.strftime("%Y-%m-%d %H:%M", time.localtime(path.stat().st_mtime))
            console.note(f"Taking the timings of {written} from {path}. Delete that file to time again.")

    def get(self, name: str, measure: Callable[[], Value]) -> Value:
        if name not in self._stored:
            self._stored[name] = value = measure()
            files.write_json(self.path, files.with_checksum(self._stored))
            console.log(f"{name}: {json.dumps(value)}")
        return self._stored[name]


@dataclasses.dataclass(frozen=True)
class _Timer:
    settings: SpeedupSettings
    target: str
    prompts: list[list[int]]
    journal: _Journal

    def plain(self, command: Command, requests: Sequence[int]) -> dict[int, float]:
        """Up to the most requests that the server runs at once."""

        def measure_step(count: int) -> float | None:
            return self._steps(server(), count).plain_ms()

        step_ms = {}
        with self._on_demand(command) as server:
            for count in requests:
                name = f"No drafter, {count} in flight, ms a step"
                if (ms := self.journal.get(name, functools.partial(measure_step, count))) is None:
                    console.warn(f"the server does not run {count} of these requests at once")
                    break
                step_ms[count] = ms
        if fall := fall_in(step_ms):
            console.warn(
                f"the time of a plain step {fall} in flight, so the host was busy, and the speed-ups are "
                f"unsure. Stop its other work, delete {self.journal.path}, and run the command again."
            )
        return step_ms

    def drafting(
        self, command: Command, length: int, step_ms: ByRequests, rows: Sequence[int]
    ) -> tuple[list[float], dict[int, float]]:
        """The acceptance rates on whole replies, and the times of steps."""

        def measure_rates() -> list[float]:
            rates = count_drafts(server(), self.settings, self.prompts).rates
            if len(rates) != length:
                raise UserError(
                    f"The server drafts {len(rates)} tokens, and was asked for {length}. If --server-command "
                    'is a script, it must pass its arguments ("$@") to the server.'
                )
            return [round(rate, 5) for rate in rates]

        def measure_step(count: int) -> float:
            return self._steps(server(), count).drafting_ms(lambda n: interpolate(step_ms, n * (length + 1)))

        with self._on_demand(command) as server:
            rates = self.journal.get(f"Drafts of {length}, acceptance rates", measure_rates)
            names = {row: f"Drafts of {length}, {row} in flight, ms a step" for row in rows}
            return rates, {r: self.journal.get(names[r], functools.partial(measure_step, r)) for r in rows}

    @contextmanager
    def _on_demand(self, command: Command) -> Iterator[Callable[[], Server]]:
        with ExitStack() as stack:
            starting = managed_server(command, self.settings, self.target, self.journal.path.parent)
            yield functools.cache(lambda: stack.enter_context(starting))

    def _steps(self, server: Server, count: int) -> StepTimer:
        settings = self.settings
        return StepTimer(
            server.taking(count), self.prompts, settings.max_new_tokens, settings.sampling, settings.seed
        )
