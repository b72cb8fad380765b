#!/usr/bin/env python
"""Training speed through the real `train` command, beside speculators and this machine's matrix-product rate.

    scripts/bench.py --peer-python PATH/TO/speculators/bin/python
    scripts/bench.py --peer-python PATH/TO/speculators/bin/python --speculator-type dspark
    scripts/bench.py --size kimi

Features are random, since speed does not depend on their values. Each program runs in a process of its own,
one after the other. Compare the ratios of one run; the rates vary from machine to machine.
"""

import argparse
import json
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file

from jaxdraft import files, hub
from jaxdraft.data.codecs import BFLOAT16
from jaxdraft.data.dataset import Example, FeatureInfo
from jaxdraft.devices.cuda_plugin import defer_cuda_plugin
from jaxdraft.storage.writer import StoreWriter

SCRIPTS = Path(__file__).parent
SMALL_TARGET = "HuggingFaceTB/SmolLM2-135M-Instruct"
# speculators' default heads, so that both sides do the same arithmetic. A block drafter's are ours too.
# DFlash2 has the whole vocabulary there.
DRAFT_VOCAB_SIZES = {"eagle3": 8192, "dflash": 8192, "dspark": 8192, "dflash2": 49152}
EAGLE3_FLAGS = "--norm-before-fc --norm-before-residual --norm-output"
TOKENS_AN_ANCHOR = 16  # of a block drafter, on both sides
WARM_UP_STEPS = 2


@dataclass(frozen=True)
class Workload:
    sample: int
    row: int
    supervised: float  # the end of each sample


WORKLOADS = {
    "chat": Workload(256, 2048, 1),
    "long": Workload(2048, 8192, 0.5),
    "agent": Workload(2048, 8192, 0.25),
}


def matrix_rate() -> tuple[float, str, int]:
    """One device's best FLOP/s on a large product in the training type, its name, and the device count."""
    defer_cuda_plugin()
    import jax

    from jaxdraft.sharding import compute_dtype

    size = 2048 if jax.default_backend() == "cpu" else 16384
    matrix = jax.random.normal(jax.random.key(0), (size, size), compute_dtype("auto"))
    product, seconds = jax.jit(lambda left, right: left @ right), []
    for _ in range(12):
        start = time.perf_counter()
        product(matrix, matrix).block_until_ready()
        seconds.append(time.perf_counter() - start)
    return 2 * size**3 / min(seconds), jax.devices()[0].device_kind, jax.device_count()


def write_kimi_sized_target(folder: Path) -> str:
    """Random stand-ins for the three weights that training reads."""
    config = files.read_json(files.CONFIGS / "targets" / "moonshotai--Kimi-K2.5.json")
    vocab, hidden = config["text_config"]["vocab_size"], config["text_config"]["hidden_size"]
    rows = (np.random.default_rng(0).standard_normal((4096, hidden), np.float32) / hidden**0.5).astype(
        BFLOAT16
    )
    matrix, gain = np.resize(rows, (vocab, hidden)), np.ones(hidden, BFLOAT16)
    files.write_json(folder / "config.json", config)
    weights = {"model.embed_tokens.weight": matrix, "lm_head.weight": matrix, "model.norm.weight": gain}
    save_file(weights, folder / "model.safetensors")
    return str(folder)


def write_features(folder: Path, target: str, workload: Workload, samples: int) -> None:
    config = hub.read_config(target)
    config |= config.get("text_config", {})
    layers, hidden, rng = config["num_hidden_layers"], config["hidden_size"], np.random.default_rng(0)
    tokens = workload.sample + 1  # The shift costs one.
    states = rng.standard_normal((tokens, 4, hidden), np.float32).astype(BFLOAT16)
    mask = np.arange(tokens) > workload.sample * (1 - workload.supervised)
    ids = rng.integers(config["vocab_size"], size=(samples, tokens))
    examples = [Example(token_ids, mask, states[:, :3], states[:, 3]) for token_ids in ids]
    info = FeatureInfo(target, (2, layers // 2, layers - 3), 3, hidden, False, BFLOAT16)
    with StoreWriter(folder, info, "bfloat16") as writer:
        for example in examples:
            writer.add(example)
        writer.finish(examples)


def run(*command: Any) -> str:
    done = subprocess.run([str(part) for part in command], capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{done.stderr}")
    return done.stdout


def time_jaxdraft(folder: Path, target: str, row: int, steps: int, flags: list[Any]) -> dict[str, float]:
    paths = ["--target", target, "--data-path", folder / "features", "--save-path", folder / "run"]
    sizes = ["--total-seq-len", row, "--max-steps", WARM_UP_STEPS + steps, "--train-data-ratio", 1]
    run(sys.executable, SCRIPTS / "train.py", *paths, *sizes, *flags)
    lines = [json.loads(line) for line in (folder / "run" / "metrics.jsonl").read_text().splitlines()]
    shutil.rmtree(folder / "run")
    keys = ("tokens_per_second", "useful_flops_per_second", "peak_memory_gib")
    return {key: statistics.median(line[key] for line in lines[WARM_UP_STEPS:]) for key in keys}


def time_peer(python: str, family: str, workload: Workload, steps: int) -> dict[str, float]:
    """Just before each workload, since rates drift."""
    sample = workload.sample
    sizes = DRAFT_VOCAB_SIZES[family], sample, steps * max(1, 2048 // sample), sample // TOKENS_AN_ANCHOR
    row = workload.row // sample, workload.supervised
    printed = run(python, SCRIPTS / "bench_peer.py", SMALL_TARGET, family, *sizes, *row)
    return json.loads(printed.splitlines()[-1])


def head_flags(family: str, kimi: bool, row: int) -> list[Any]:
    if kimi:
        return ["--config", "kimi-k2.5" if family == "eagle3" else "kimi-k2.5-dspark", "--epochs", 1000]
    own = EAGLE3_FLAGS.split() if family == "eagle3" else ["--max-anchors", row // TOKENS_AN_ANCHOR]
    return ["--draft-vocab-size", DRAFT_VOCAB_SIZES[family], "--optimizer", "adamw", *own]


def describe(result: dict[str, float]) -> str:
    line = "exact   " if result["ttt_keep"] == 1 else "keep {ttt_keep:<3}"
    line += "{tokens_per_second:8,.0f} tokens/s in {peak_memory_gib:.1f} GiB, "
    line += "{share_of_matrix_rate:.0%} of that rate"
    if "ratio" in result:
        line += "; speculators {peer_tokens_per_second:,.0f} in {peer_peak_memory_gib:.1f} GiB"
        line += "; ratio {ratio:.2f}"
    return line.format(**result)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--peer-python", help="The Python of an environment that has speculators 0.9.")
    parser.add_argument("--size", choices=["small", "kimi"], default="small", help="kimi needs a large GPU.")
    parser.add_argument("--speculator-type", choices=list(DRAFT_VOCAB_SIZES), default="eagle3")
    parser.add_argument("--workloads", nargs="+", choices=list(WORKLOADS), default=list(WORKLOADS))
    parser.add_argument("--steps", type=int, default=5, help="Timed steps; their median counts.")
    parser.add_argument(
        "--ttt-keep", type=float, nargs="+", default=[1, 0.5], help="Each gets its own lines; 1 is exact."
    )
    parser.add_argument("--json", action="store_true")
    options, more_flags = parser.parse_known_args()
    kimi, family = options.size == "kimi", options.speculator_type
    if kimi and options.peer_python:
        parser.error("the peer is timed at the small size only")

    # In a child, so that this process never holds a GPU's memory.
    with ProcessPoolExecutor(1, get_context("spawn")) as child:
        rate, device, devices = child.submit(matrix_rate).result()
    # The first --ttt-keep's figures are a workload's own, and the others' lie within them.
    results: dict[str, dict[str, Any]] = {}
    if not options.json:
        print(f"{devices} x {device}; a large matrix product runs at {rate / 1e9:,.0f} GFLOP/s on one")
    for name in options.workloads:
        workload = WORKLOADS[name]
        with tempfile.TemporaryDirectory() as temporary:
            folder, row = Path(temporary), 4 * workload.row if kimi else workload.row
            target = write_kimi_sized_target(folder / "target") if kimi else SMALL_TARGET
            flags = [*head_flags(family, kimi, row), "--speculator-type", family]
            write_features(folder / "features", target, workload, devices * row // workload.sample)
            peer = (
                time_peer(options.peer_python, family, workload, options.steps) if options.peer_python else {}
            )
            for keep in options.ttt_keep if family == "eagle3" else [1]:
                result = time_jaxdraft(
                    folder, target, row, options.steps, [*flags, *more_flags, "--ttt-keep", keep]
                )
                result |= {"ttt_keep": keep} | {f"peer_{key}": value for key, value in peer.items()}
                result["share_of_matrix_rate"] = result["useful_flops_per_second"] / (rate * devices)
                if peer:
                    result["ratio"] = result["tokens_per_second"] / peer["tokens_per_second"]
                if not options.json:
                    print(f"{name:6}{describe(result)}", flush=True)
                if results.setdefault(name, result) is not result:
                    results[name].setdefault("others", []).append(result)
    if options.json:
        print(json.dumps({"device": device, "devices": devices, "matrix_flops": rate, "workloads": results}))


if __name__ == "__main__":
    main()
