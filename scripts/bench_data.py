#!/usr/bin/env python
"""Times the input side: planning a run, and writing and reading a store of Kimi-K2.5's width.

With --baseline, it compares the store with another checkout's, whose Python runs its own copy of this file.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from pathlib import Path

import numpy as np

from jaxdraft.config.training import RecipeSettings
from jaxdraft.data.batches import Collator, RowReader
from jaxdraft.data.codecs import BFLOAT16
from jaxdraft.data.dataset import Example, FeatureInfo, SampleIndex, Skips
from jaxdraft.data.packing import cut_segments, pack
from jaxdraft.data.schedule import (
    DataSchedule,
    Grouping,
    Position,
    cut_for_rows,
    plan_schedule,
    split_samples,
)
from jaxdraft.storage.store import Storage, Store, store_bytes
from jaxdraft.storage.writer import StoreWriter
from jaxdraft.train.loader import read_ahead

SAMPLES, TOKENS, ROWS, EXCHANGE = 4, 2048, 24, 128
WRITTEN, READ = "tokens written a second", "tokens read a second"
INFO = FeatureInfo(None, (2, 30, 58), 3, 7168, False, BFLOAT16)


def time_writing(folder: Path, storage: Storage, examples: list[Example]) -> dict[str, float]:
    started, cpu_started = time.perf_counter(), time.process_time()
    with StoreWriter(folder, INFO, storage) as writer:
        for example in examples:
            writer.add(example)
        writer.finish(examples)
    seconds, cpu_seconds = time.perf_counter() - started, time.process_time() - cpu_started
    tokens = sum(len(example.token_ids) for example in examples)
    supervised = sum(int(example.loss_mask.sum()) for example in examples)
    return {
        "bytes a token": sum(path.stat().st_size for path in folder.iterdir()) / tokens,
        WRITTEN: tokens / seconds,
        "MB of states a CPU-second": store_bytes(INFO, tokens, supervised, "bfloat16") / cpu_seconds / 1e6,
    }


def time_reading(store: Store) -> dict[str, float]:
    """The row holds the last samples, which are those that share the longest prefixes."""
    length, numbers = SAMPLES * TOKENS, np.arange(len(store.index.lengths))[-SAMPLES:]
    segments = cut_segments(store.index, numbers, length, steps=3, overlap=2)
    plan = pack(segments, np.arange(len(segments)), length, None, np.random.RandomState(0))
    reader = RowReader(store, plan, length, Skips(0))
    started, cpu_started = time.perf_counter(), time.process_time()
    batches = read_ahead(Collator(reader), np.zeros((ROWS, 1), int), np.full(ROWS, length), 4 * 2**30)
    tokens = sum(length for _ in batches)
    return {
        READ: tokens / (time.perf_counter() - started),
        "tokens read a CPU-second": tokens / (time.process_time() - cpu_started),
    }


def time_store(storage: Storage, examples: list[Example]) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        return time_writing(Path(folder), storage, examples) | time_reading(Store(Path(folder)))


def show(name: str, passes: list[dict[str, float]]) -> dict[str, float]:
    """Prints each figure's median and range, and returns the medians."""
    print(f"{name}:")
    medians = {}
    for key in passes[0]:
        values = [each[key] for each in passes]
        medians[key] = statistics.median(values)
        print(f"  {medians[key]:9,.0f} {key} ({min(values):,.0f} to {max(values):,.0f})")
    return medians


def compare(baseline: str, samples: int, passes: int) -> None:
    """Each pass of each case has a process of its own, and the cases alternate."""
    # -I keeps this checkout off the baseline's path.
    package = subprocess.check_output([baseline, "-I", "-c", "import jaxdraft; print(jaxdraft.__file__)"])
    script = Path(os.fsdecode(package.strip())).parents[1] / "scripts" / Path(__file__).name
    if not script.is_file() or "--once" not in script.read_text(encoding="utf-8"):
        sys.exit(f"{script} is missing, or has no --once. Give the Python of a later checkout.")
    cases = {
        "baseline int8": [baseline, "-I", str(script), "--once", "int8"],
        **{storage: [sys.executable, __file__, "--once", storage] for storage in ("int8", "int4")},
    }
    found: dict[str, list[dict[str, float]]] = {name: [] for name in cases}
    for name, command in [*cases.items()] * passes:
        found[name].append(json.loads(subprocess.check_output([*command, "--samples", str(samples)])))
    before, int8, int4 = (show(name, each) for name, each in found.items())
    print(f"int8 is written {int8[WRITTEN] / before[WRITTEN]:.2f} times as fast as the baseline's")
    print(f"int4 is written {int4[WRITTEN] / int8[WRITTEN]:.2f} times as fast as int8")
    print(f"int4 is read {int4[READ] / int8[READ]:.2f} times as fast as int8")


def time_planning(samples: int) -> float:
    """For lognormal lengths with a mean of 2,000 in rows of 8,192. The best of three passes, each of a
    million samples in all, so that a short plan cannot slip between the machine's busy moments."""
    lengths = np.random.default_rng(0).lognormal(np.log(2000) - 0.5, 1, samples).astype(int) + 4
    index = SampleIndex(lengths, np.stack([np.arange(samples), lengths // 2, lengths], axis=1))
    settings, repeats = RecipeSettings(target="any"), 1_000_000 // samples

    def plan() -> DataSchedule:
        segments = cut_for_rows(index, split_samples(index, 1, settings.seed).training, settings, 0)
        return plan_schedule(
            segments, settings, Grouping.choose(settings, devices=8), settings.seed, Position()
        )

    seconds = min(timeit.repeat(plan, number=repeats, repeat=3)) / repeats
    print(f"planning {samples:,} samples: {seconds:.3f} s, fill {plan().rows.fill:.2%}")
    return seconds


def workloads(unshared: int) -> dict[str, list[Example]]:
    """Each ends with samples of `TOKENS` tokens, whose second half is supervised."""
    states = np.random.default_rng(0).standard_normal((TOKENS, 4, 7168), np.float32).astype(BFLOAT16)
    ids = np.arange(TOKENS)

    def sample(number: int, shared: int, length: int = TOKENS) -> Example:
        token_ids = np.where(ids < shared, ids, ids + number + 1)[:length]
        return Example(token_ids, (ids >= TOKENS // 2)[:length], states[:length, :3], states[:length, 3])

    def turn(length: int) -> Example:
        """It ends with reasoning that later samples leave out, so their parts do not adjoin."""
        return sample(SAMPLES, length, min(length + EXCHANGE // 2, TOKENS))

    history = [turn(length) for length in range(EXCHANGE, TOKENS, EXCHANGE)]
    return {
        "nothing shared": [sample(n, 0) for n in range(unshared)],
        "90% shared": [sample(n, TOKENS * 9 // 10) for n in range(SAMPLES + 1)],
        f"a history in parts of {EXCHANGE}": history + [sample(n, TOKENS - 8) for n in range(SAMPLES)],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--baseline", metavar="PYTHON", help="The Python of another checkout's environment.")
    parser.add_argument("--samples", type=int, default=16, help="How many that share nothing are written.")
    parser.add_argument("--passes", type=int, default=3)
    parser.add_argument("--once", metavar="STORAGE", help="Time one store, and print JSON.")
    options = parser.parse_args()
    if options.once:
        examples = workloads(options.samples)["nothing shared"]
        time_store(options.once, examples[:SAMPLES])  # Memory is far dearer at its first use.
        print(json.dumps(time_store(options.once, examples)))
    elif options.baseline:
        compare(options.baseline, options.samples, options.passes)
    else:
        ratio = time_planning(1_000_000) / time_planning(100_000)
        print(f"ten times the samples: {ratio:.1f} times the time")
        storage: Storage
        for name, examples in workloads(options.samples).items():
            for storage in ("bfloat16", "int8", "int4"):
                show(f"{name}, {storage}", [time_store(storage, examples) for _ in range(options.passes)])


if __name__ == "__main__":
    main()
