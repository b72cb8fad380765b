"""An estimate of a run's speed on GPUs that need not be there, and of what limits it."""

import math
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from jaxdraft.data.schedule import DataSchedule
from jaxdraft.devices.gpus import Rates
from jaxdraft.devices.hlo import read_program, seconds_by_kind
from jaxdraft.drafters.objective import Objective
from jaxdraft.ops.blockwise import Blockwise
from jaxdraft.train.memory import Compiled

# The fused kernel makes nine products where six are useful, and reads half a tile of keys beyond each range.
_ATTENTION_WORK, _SPARE_KEYS = 9 / 6, 64


@dataclass(frozen=True)
class Workload:
    """One optimizer step. A microbatch lasts as long as its slowest row, so these describe that row."""

    tokens: float  # of the whole step
    microbatches: int
    chunks: float  # of anchors, in a microbatch
    targets: float
    context: float  # the mean number of tokens before a target, in its sample

    @classmethod
    def assumed(
        cls, compiled: Compiled, rows: int, supervised_share: float, sample_length: int
    ) -> "Workload":
        length, step = compiled.row_length, compiled.step
        targets, context = length * supervised_share, min(sample_length, length) * (1 - supervised_share / 2)
        microbatches = math.ceil(rows / step.mesh.size)
        chunks = step.objective.anchors_in(targets, targets) / step.objective.chunk_size
        return cls(rows * length, microbatches, chunks, targets, context)

    @classmethod
    def typical(cls, compiled: Compiled, data_schedule: DataSchedule) -> "Workload":
        """The step with the median number of tokens, of those with the last stage's rows."""
        plan, tokens = data_schedule.rows, data_schedule.rows.tokens
        steps = [rows for rows in data_schedule.step_rows() if plan.lengths[rows[0]] == compiled.row_length]
        rows = sorted(steps, key=lambda rows: tokens[rows].sum())[len(steps) // 2]
        slowest = plan.select(rows[:: compiled.step.mesh.size])
        segments = slowest.segments[slowest.order]
        targets = segments.targets[:, 0]
        # A length index does not say more, so a segment's targets are taken to be its last tokens.
        context = np.average(segments.stop - segments.start - targets / 2, weights=targets)
        objective = compiled.step.objective
        chunks = np.ceil(
            objective.anchors_in(slowest.anchors, slowest.targets[:, 0]) / objective.chunk_size
        ).mean()
        return cls(tokens[rows].sum(), len(slowest), chunks, targets.sum() / len(slowest), context)


@dataclass(frozen=True)
class Pace:
    card_seconds: dict[str, float]  # what a GPU does in a step, one after the other
    input_seconds: dict[str, float]  # what goes on meanwhile
    tokens: float

    @classmethod
    def of(
        cls, compiled: Compiled, work: Workload, rates: Rates, token_bytes: float, disk_rate: float
    ) -> "Pace":
        objective, length, devices = compiled.step.objective, compiled.row_length, compiled.step.mesh.size

        programs = [read_program(program.as_text()) for program in compiled.programs]

        def seconds_with(key_blocks: float) -> dict[str, float]:
            def trips(scope: str) -> float:
                return key_blocks if "attention" in scope else objective.trips(scope, length, work.chunks)

            seconds: dict[str, float] = defaultdict(float)
            for program, times in zip(programs, (1, work.microbatches, 1), strict=True):
                for kind, value in seconds_by_kind(program, rates, devices, trips).items():
                    seconds[kind] += times * value
            return seconds

        gpu = seconds_with(0)
        if isinstance(objective.kernel, Blockwise):  # Its scores pass through the GPU's memory.
            blocks = _key_blocks(objective, objective.kernel, work, length)
            gpu["attention"] = sum(seconds_with(blocks).values()) - sum(gpu.values())
        else:
            flops = objective.attention_flops(length, work.targets, work.context + _SPARE_KEYS)
            gpu["attention"] = work.microbatches * _ATTENTION_WORK * flops / rates.attention
        step_bytes = work.tokens * token_bytes
        inputs = {"disk": step_bytes / disk_rate, "host copies": step_bytes / devices / rates.host_copy}
        return cls({kind: float(value) for kind, value in gpu.items()}, inputs, float(work.tokens))

    @property
    def fed_seconds(self) -> float:
        return sum(self.card_seconds.values())

    @property
    def step_seconds(self) -> float:
        return float(max(self.fed_seconds, *self.input_seconds.values()))

    @property
    def limit(self) -> str:
        """The input that the GPUs wait for, or else what they spend most time on."""
        among = self.card_seconds if self.step_seconds == self.fed_seconds else self.input_seconds
        return max(among, key=lambda kind: among[kind])


def _key_blocks(objective: Objective, kernel: Blockwise, work: Workload, length: int) -> float:
    """That a block of queries visits: from the first one's earliest key to the last query."""
    flops, for_one_key = (objective.attention_flops(length, work.targets, keys) for keys in (work.context, 1))
    queries = work.chunks * objective.chunk_size * objective.width
    spanned = flops / for_one_key + length * min(kernel.query_block / queries, 1)
    return min(spanned / kernel.key_block + 1, math.ceil(length / kernel.key_block))
