"""Times the feature store at Kimi-K2.5's width: writing it, and building rows from it on two threads."""

import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from jaxdraft.data.example import BFLOAT16, Example, FeatureInfo
from jaxdraft.data.packing import cut_pieces, pack
from jaxdraft.data.rows import RowReader, row_bytes
from jaxdraft.data.skips import Skips
from jaxdraft.data.store import Storage, Store, StoreWriter

SAMPLES, TOKENS, ROWS = 4, 2048, 6
INFO = FeatureInfo(None, (2, 30, 58), 3, 7168, False, BFLOAT16)


def measure(folder: Path, storage: Storage, examples: list[Example]) -> str:
    length = SAMPLES * TOKENS
    started = time.perf_counter()
    with StoreWriter(folder, INFO, storage) as writer:
        for example in examples:
            writer.add(example)
        writer.finish(examples)
    written = length / (time.perf_counter() - started)

    store = Store(folder)
    pieces = cut_pieces(store.index, np.arange(SAMPLES), length, steps=3, overlap=2)
    plan = pack(pieces, np.arange(len(pieces)), length, None, np.random.default_rng(0))
    reader = RowReader(store, plan, length, Skips(0))
    rates = []
    with ThreadPoolExecutor(2) as threads:
        for _ in range(5):
            started = time.perf_counter()
            list(threads.map(lambda _: len(reader.read(0, length)), range(ROWS)))
            rates.append(ROWS * row_bytes(length, INFO) / (time.perf_counter() - started) / 1e9)
    return (
        f"{storage}: writes {written:,.0f} tokens/s, reads {statistics.median(rates):.1f} GB/s "
        f"({min(rates):.1f} to {max(rates):.1f})"
    )


def main() -> None:
    states = np.random.default_rng(0).standard_normal((TOKENS, 4, 7168), np.float32).astype(BFLOAT16)
    ids = np.arange(TOKENS)
    examples = [Example(ids + i, ids >= TOKENS // 2, states[:, :3], states[:, 3]) for i in range(SAMPLES)]
    storage: Storage
    for storage in ("bfloat16", "int8"):
        with tempfile.TemporaryDirectory() as folder:
            print(measure(Path(folder), storage, examples))


if __name__ == "__main__":
    main()
