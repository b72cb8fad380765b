"""The parts that time the training step. Weights and states are random, and every token is supervised.

The step size is 0, so all runs see the same weights, and their losses and gradients can be compared.
"""

import dataclasses
import functools
import itertools
import math
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxdraft import files
from jaxdraft.config.training import TrainSettings
from jaxdraft.data.batches import RowReader
from jaxdraft.data.codecs import BFLOAT16
from jaxdraft.data.dataset import Example, FeatureInfo, Skips
from jaxdraft.data.schedule import DataSchedule, Grouping, Position, cut_for_rows, plan_schedule
from jaxdraft.devices import hlo
from jaxdraft.devices.hosts import free_device_bytes, start_devices
from jaxdraft.devices.profiler import TIME_SHARES, Profiler
from jaxdraft.drafters.families import family_named
from jaxdraft.gpu_check.check import Figures, Size
from jaxdraft.gpu_check.parts import MATRIX_RATE
from jaxdraft.models.architecture import TargetConfig
from jaxdraft.runs.checkpoint import State
from jaxdraft.runs.folder import PROFILE
from jaxdraft.storage.store import STORE, Storage, Store
from jaxdraft.storage.writer import StoreWriter
from jaxdraft.train import memory
from jaxdraft.train.loader import Stepper
from jaxdraft.train.metrics import Monitor
from jaxdraft.train.spec import build_step, drafter_kernel
from jaxdraft.train.trainer import Loop

_WARM_UP_STEPS = 2
_BOUNDARIES = (2, 30, 58)
_DISTINCT_SAMPLES = 8
# How far an option that only rounds may move the loss, and the gradient's norm.
_LOSS_TOLERANCE, _GRADIENT_TOLERANCE = 0.02, 0.1


def step(size: Size, work: Path) -> Figures:
    bench = _Bench(size, work)
    compiled, seconds = _timed(bench.compile)
    yield {"compile_seconds": seconds, "chunk_size": compiled.step.objective.chunk_size}
    yield {"planned_gib": compiled.peak_bytes / memory.GIB}
    yield {"resident": bench.resident(compiled)}
    yield {"fed": (fed := bench.fed(compiled))}
    for storage in ("int8", "int4"):
        yield {f"fed from {storage}": (coded := bench.fed(compiled, storage))}
        _require_close(f"{storage} rows", coded, fed)


def async_dispatch(size: Size, work: Path) -> Figures:
    """After `step`, this also shows what the cache of programs saves."""
    bench = _Bench(size, work)
    compiled, seconds = _timed(bench.compile)
    yield {"compile_seconds": seconds, "fed": bench.fed(compiled)}


def profile(size: Size, work: Path) -> Figures:
    bench = _Bench(size, work)
    bench.fed(bench.compile(), profiled=range(_WARM_UP_STEPS + 1, _WARM_UP_STEPS + 2))
    if not (shares := files.read_json(work / PROFILE / TIME_SHARES)):
        raise ValueError("the trace holds none of the step's operations")
    yield {"time_shares": {name: share for name, share in shares.items() if share >= 0.005}}


def options(size: Size, work: Path) -> Figures:
    bench = _Bench(size, work)
    changes: dict[str, dict[str, Any]] = {
        "all off": {},
        "ttt-keep 0.7": {"ttt_keep": 0.7},
        "fp8": {"matmul_dtype": "fp8"},
        "ttt-keep 0.7 and fp8": {"ttt_keep": 0.7, "matmul_dtype": "fp8"},
        "short chunks": {"chunk_size": size.row // 16},
        "bfloat16 reduce-scatter": {"reduce_dtype": "bfloat16"},
    }
    # Compiling is mostly the host's work, so it overlaps. Nothing is timed until all of it is done.
    with ThreadPoolExecutor(len(changes)) as threads:
        compiling = {name: threads.submit(bench.compile, **change) for name, change in changes.items()}
    found = {}
    for name, compiled in compiling.items():
        found[name] = figures = bench.resident(compiled.result())
        figures["speed_up"] = figures["tokens_per_second"] / found["all off"]["tokens_per_second"]
        if "matmul_dtype" in changes[name]:
            figures["fp8_share"] = hlo.fp8_share(compiled.result().programs.accumulate.as_text())
        yield {name: figures}
    for name in (name for name, change in changes.items() if "ttt_keep" not in change):
        _require_close(name, found[name], found["all off"])


def blocks(size: Size, work: Path) -> Figures:
    """DSpark with the whole vocabulary. It has two layers, so that one card holds all of its state."""
    shape = {"num_layers": 2, "num_key_value_heads": max(size.heads // 8, 1), "sliding_window": size.sample}
    recipe = {"train_lm_head": False, "draft_vocab_size": size.vocab, "max_anchors": size.row // 16}
    bench = _Bench(size, work, speculator_type="dspark", **shape, **recipe)
    with ThreadPoolExecutor(2) as threads:
        plain, fp8 = threads.map(lambda dtype: bench.compile(matmul_dtype=dtype), ("auto", "fp8"))
    yield {"chunk_size": plain.step.objective.chunk_size, "planned_gib": plain.peak_bytes / memory.GIB}
    yield {"resident": (exact := bench.resident(plain))}
    yield {"fp8": (rounded := bench.resident(fp8))}
    _require_close("fp8", rounded, exact)


class _Bench:
    def __init__(self, size: Size, work: Path, **changes: Any) -> None:
        self.size, self.work = size, work
        settings = TrainSettings(
            target="random",
            data_path=(work,),
            save_path=work,
            total_seq_len=size.row,
            ttt_steps=size.ttt_steps,
            draft_vocab_size=size.draft_vocab,
            train_lm_head=True,
            optimizer="adamw",
            lr=0,
            dtype="bfloat16",
            ttt_keep=1,
            matmul_dtype="auto",
            reduce_dtype="float32",
        )
        settings = dataclasses.replace(settings, **changes)
        self.mesh, family = start_devices(settings), family_named(settings.speculator_type)
        shape = {"hidden_size": size.hidden, "intermediate_size": size.intermediate, "vocab_size": size.vocab}
        shape |= {"num_attention_heads": size.heads, "head_dim": size.head_size}
        shape |= {"num_hidden_layers": 61, "max_position_embeddings": size.row}
        self.target = TargetConfig.from_dict(shape, "random")
        self.config = family.new_config(settings, self.target, _BOUNDARIES, settings.draft_vocab_size or 0)
        self.settings = family.resolve_defaults(settings, self.config)
        self.info = FeatureInfo(None, _BOUNDARIES, len(_BOUNDARIES), size.hidden, False, BFLOAT16)
        self.kernel = drafter_kernel(self.settings, self.config, size.sample)
        self.free = free_device_bytes()

    def compile(self, **changes: Any) -> memory.Compiled:
        settings, row = dataclasses.replace(self.settings, **changes), self.size.row
        step = build_step(settings, self.config, self.target, self.mesh, self.kernel)
        return memory.compile_to_fit(step, row, self.info, self.free, settings.chunk_size is None)

    def fed(
        self, compiled: memory.Compiled, storage: Storage = "bfloat16", profiled: range = range(0)
    ) -> dict[str, float]:
        """Through the loop that `train` runs, from a store in the page cache."""
        (data_schedule, stepper, state), lines = self._start(compiled, storage), list[dict[str, Any]]()
        profiler = Profiler(self.work / PROFILE, profiled, None, compiled.programs)
        Loop(stepper, data_schedule, Monitor(stepper, data_schedule, lines.append), profiler).run(state)
        keys = "tokens_per_second", "data_wait_share", "peak_memory_gib", "useful_flops_per_second"
        figures = {key: statistics.median(line[key] for line in lines[_WARM_UP_STEPS:]) for key in keys}
        figures |= self._rates(figures.pop("useful_flops_per_second"))
        return figures | {key: lines[0][key] for key in ("loss", "gradient_norm")}

    def resident(self, compiled: memory.Compiled) -> dict[str, float]:
        """The first step again and again, with its rows on the cards."""
        data_schedule, stepper, state = self._start(compiled, "bfloat16")
        numbers, times = data_schedule.step_rows()[0], []
        with stepper.feed([numbers]) as fed:
            rows = itertools.repeat(next(fed))
        for _ in range(_WARM_UP_STEPS + self.size.timed_steps):
            started = time.perf_counter()
            sums = stepper.sums(state.weights, numbers, rows, lambda _: None)
            state, outcome = jax.block_until_ready(compiled.programs.apply(state, sums, np.float32(0)))
            del sums
            times.append(time.perf_counter() - started)
        seconds, tokens = statistics.median(times[_WARM_UP_STEPS:]), self.size.row * self.mesh.size
        totals, norm = jax.device_get(outcome)
        if not math.isfinite(norm):
            raise ArithmeticError("the gradient is not finite")
        flops = compiled.step.objective.useful_flops(self.settings.train_lm_head, tokens, totals)
        figures = {"tokens_per_second": tokens / seconds, **self._rates(flops / seconds)}
        loss = compiled.step.objective.figures(totals)["loss"]
        return figures | {"loss": loss, "gradient_norm": float(norm)}

    def _rates(self, flops: float) -> dict[str, float]:
        figures, measured = {"useful_tflops": flops / self.mesh.size / 1e12}, self.work / MATRIX_RATE
        if measured.exists():
            figures["share_of_matrix_rate"] = flops / self.mesh.size / files.read_json(measured)["flops"]
        return figures

    def _weights(self, compiled: memory.Compiled) -> tuple[State, Any]:
        """Drawn on the cards, since the host would take a minute."""
        state, frozen = compiled.step.abstract_state(), compiled.step.abstract_frozen(self.info)
        weights, frozen = jax.tree.map(_random_like, (state.weights, frozen))
        zeros = jax.tree.map(lambda leaf: jnp.zeros_like(leaf, device=leaf.sharding), state.optimizer)
        return State(weights, zeros), frozen

    def _start(self, compiled: memory.Compiled, storage: Storage) -> tuple[DataSchedule, Stepper, State]:
        folder = self.work / f"store-{storage}"
        if not (folder.exists() and STORE.read(folder).get("complete")):
            self._write_store(folder, storage)
        store = Store(folder)
        pieces = cut_for_rows(store.index, np.arange(len(store.index.lengths)), self.settings, 0)
        grouping = Grouping.choose(self.settings, self.mesh.size)
        data_schedule = plan_schedule(pieces, self.settings, grouping, self.settings.seed, Position())
        reader, (state, frozen) = (
            RowReader(store, data_schedule.rows, self.size.vocab, Skips(0)),
            self._weights(compiled),
        )
        programs = {self.size.row: compiled.programs}
        return (
            data_schedule,
            Stepper(compiled.step, programs, frozen, reader, self.settings.prefetch_gib),
            state,
        )

    def _write_store(self, folder: Path, storage: Storage) -> None:
        """It lists a few samples many times. Their token ids follow Zipf's law, as words do."""
        size, random = self.size, np.random.default_rng(0)
        tokens = size.sample + 1  # The shift costs one.
        states = random.standard_normal((tokens, 4, size.hidden), np.float32).astype(BFLOAT16)
        ids = (size.vocab ** random.random((_DISTINCT_SAMPLES, tokens))).astype(int) - 1
        examples = [Example(each, np.ones(tokens, bool), states[:, :3], states[:, 3]) for each in ids]
        count = (_WARM_UP_STEPS + size.timed_steps) * self.mesh.size * size.row // size.sample
        with StoreWriter(folder, self.info, storage) as writer:
            for example in examples:
                writer.add(example)
            writer.finish(examples[number % len(examples)] for number in range(count))


def _random_like(leaf: jax.ShapeDtypeStruct) -> jax.Array:
    return _drawer(leaf.shape, leaf.dtype, leaf.sharding)()


@functools.cache
def _drawer(shape: tuple[int, ...], dtype: np.dtype, sharding: Any) -> Any:
    def draw() -> jax.Array:
        if len(shape) == 1:
            return jnp.arange(shape[0], dtype=dtype) if dtype.kind == "i" else jnp.ones(shape, dtype)
        return jax.random.normal(jax.random.key(sum(shape)), shape, dtype) * shape[0] ** -0.5

    return jax.jit(draw, out_shardings=sharding)


def _timed(function: Any) -> tuple[Any, float]:
    started = time.perf_counter()
    return function(), time.perf_counter() - started


def _require_close(name: str, found: dict[str, float], wanted: dict[str, float]) -> None:
    for key, tolerance in ("loss", _LOSS_TOLERANCE), ("gradient_norm", _GRADIENT_TOLERANCE):
        if not math.isclose(found[key], wanted[key], rel_tol=tolerance):
            raise ArithmeticError(f"with {name} the {key} is {found[key]:.4g}, and without {wanted[key]:.4g}")
