"""Extraction through --target-python, against a bare transformers loop in the same Python.

python scripts/bench_worker.py --target-python /opt/torch/bin/python

The bare loop reads batches of one length, keeps nothing, and skips the head. jaxdraft gets samples of mixed
lengths, as a job has them, and writes a store. Both have loaded the model, and take turns, so a busy host
slows both. The best of the rounds counts.
"""

import argparse
import subprocess
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import psutil

from jaxdraft.backends import backend_for
from jaxdraft.backends.base import Backend
from jaxdraft.config.commands import ExtractSettings
from jaxdraft.data.dataset import Sample
from jaxdraft.models.architecture import describe_target
from jaxdraft.storage.writer import StoreWriter

# It answers each line "ROWS LENGTH BATCHES" with an empty one.
BARE_LOOP = """
import sys, torch, transformers
device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=dtype).to(device)
with torch.inference_mode():
    for line in sys.stdin:
        rows, length, batches = map(int, line.split())
        for _ in range(batches):
            tokens = torch.randint(1000, (rows, length), device=device)
            states = model.base_model(tokens, use_cache=False, output_hidden_states=True).hidden_states
            states[-1][0, 0, 0].item()
        print(flush=True)
"""


def bare(process: subprocess.Popen, rows: int, length: int, batches: int) -> int:
    assert process.stdin and process.stdout
    print(rows, length, batches, file=process.stdin, flush=True)
    assert process.stdout.readline(), "the bare loop has ended"
    return rows * length * batches


def extract(backend: Backend, length: int, count: int) -> int:
    random = np.random.default_rng(0)
    lengths = np.linspace(0.75 * length, 1.25 * length, count).astype(int)
    samples = [Sample(random.integers(1000, size=n, dtype=np.int32), np.ones(n, bool)) for n in lengths]
    with (
        tempfile.TemporaryDirectory() as folder,
        StoreWriter(Path(folder), backend.info, "bfloat16") as store,
    ):
        for _, example in backend.hidden_states(enumerate(samples)):
            store.add(example)  # type: ignore[arg-type]
    return int(lengths.sum())


def rates(work: Callable[[], int]) -> np.ndarray:
    """Tokens a second, and tokens a CPU-second of this process and all that it has started."""

    def clocks() -> np.ndarray:
        processes = [own := psutil.Process(), *own.children(recursive=True)]
        return np.array([time.perf_counter(), sum(sum(each.cpu_times()[:2]) for each in processes)])

    began = clocks()
    return work() / (clocks() - began)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--target-python", required=True)
    parser.add_argument("--target", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--lengths", type=int, nargs="+", default=[64, 2048], help="of a sample, on average")
    parser.add_argument("--tokens", type=int, default=4096, help="in a round")
    parser.add_argument("--batch-tokens", type=int, default=1024, help="in a batch of the bare loop")
    parser.add_argument("--rounds", type=int, default=2)
    given = parser.parse_args()

    named = {"target": given.target, "target_python": given.target_python}
    settings = ExtractSettings(**named, data_path="unused", save_path=Path("unused"))
    command = [given.target_python, "-I", "-c", BARE_LOOP, given.target]
    with (
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process,
        backend_for(settings, describe_target(given.target).boundaries()) as backend,
    ):
        backend.probe()
        bare(process, 1, 24, 1)
        for length in given.lengths:
            rows, count = max(given.batch_tokens // length, 1), max(given.tokens // length, 2)
            sides = (
                partial(bare, process, rows, length, -(-count // rows)),
                partial(extract, backend, length, count),
            )
            theirs, ours = np.max([[rates(side) for side in sides] for _ in range(given.rounds)], axis=0)
            for unit, bare_rate, rate in zip(("second", "CPU-second"), theirs, ours, strict=True):
                print(
                    f"Samples of {length:,} tokens: {rate:,.0f} tokens a {unit}, which is "
                    f"{rate / bare_rate:.0%} of the bare loop's {bare_rate:,.0f}."
                )


if __name__ == "__main__":
    main()
