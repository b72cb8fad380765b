"""`metrics.jsonl`, and the loggers that mirror it."""

import importlib.util
import json
import math
import os
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import yaml

from jaxdraft import console, files
from jaxdraft.errors import UserError
from jaxdraft.runs.folder import SETTINGS

METRICS = "metrics.jsonl"
Record = dict[str, Any]
Log = Callable[[Record], None]


def read_metrics(run: Path) -> list[Record]:
    """Leaves out a damaged line, and a last one that a crash cut short or that is still being written."""
    path, records = run / METRICS, []
    lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
    for number, line in enumerate(lines, 1):
        record = None
        with suppress(ValueError, RecursionError):
            record = json.loads(line)
        if isinstance(record, dict) and type(record.get("step")) is int:
            records.append(record)
        elif line.strip():
            console.warn(f"{path}, line {number} is damaged, and is left out")
    return records


@contextmanager
def open_log(
    run: Path, step: int, loggers: Iterable[str] = (), name: str | None = None, revalidating: bool = False
) -> Iterator[Log]:
    """Continues after `step`. Later lines belong to steps that were lost and will be done again."""
    kept = [record for record in read_metrics(run) if record["step"] <= step]
    if revalidating:
        kept = [record for record in kept if record["step"] < step or "validation_loss" not in record]
    files.write_text(run / METRICS, "".join(json.dumps(record) + "\n" for record in kept))
    with ExitStack() as stack:
        file = stack.enter_context((run / METRICS).open("a", buffering=1))
        mirrors = [stack.enter_context(_LOGGERS[kind](run, name, step)) for kind in set(loggers)]

        def log(record: Record) -> None:
            try:
                file.write(json.dumps({key: _finite(value) for key, value in record.items()}) + "\n")
                for mirror in mirrors:
                    mirror(_scalars(record))
            except OSError as error:
                with suppress(OSError):  # Closing tries the failed write again.
                    stack.close()
                raise UserError(
                    f"The metrics could not be written to {run}: {error.strerror or error}. "
                    "Checkpoints are whole; the same command resumes from the last."
                ) from error

        yield log
        os.fsync(file.fileno())


def _finite(value: Any) -> Any:
    """JSON has no NaN."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _scalars(record: Record) -> Record:
    flat: Record = {}
    for name, figures in record.get("validation_sets", {}).items():
        flat |= {f"validation_{key}/{name}": figures.get(key) for key in ("loss", "acceptance_length")}
    for key, value in record.items():
        flat |= (
            {f"{key}/{i}": item for i, item in enumerate(value)} if isinstance(value, list) else {key: value}
        )
    return {key: value for key, value in flat.items() if isinstance(value, int | float)}


@contextmanager
def _tensorboard(run: Path, name: str | None, step: int) -> Iterator[Log]:
    """Not `SummaryWriter`: its thread dies of a failed write, and the run then waits for it for ever."""
    from tensorboardX import RecordWriter
    from tensorboardX.proto.event_pb2 import Event

    folder = run / "tensorboard" / (name or "")
    folder.mkdir(parents=True, exist_ok=True)
    with closing(RecordWriter(str(folder / f"events.out.tfevents.{time.time():.6f}"))) as writer:

        def write(**content: Any) -> None:
            writer.write(Event(wall_time=time.time(), **content).SerializeToString())
            writer.flush()

        def log(scalars: Record) -> None:
            values = [{"tag": key, "simple_value": scalars[key]} for key in scalars if key != "step"]
            write(step=scalars["step"], summary={"value": values})

        write(file_version="brain.Event:2")
        # TensorBoard then forgets what earlier files say of this step and later ones.
        write(step=step + 1, session_log={"status": "START"})
        yield log


def require_loggers(loggers: Iterable[str]) -> None:
    if "wandb" in loggers and not importlib.util.find_spec("wandb"):
        raise UserError("--logger wandb needs an extra: pip install 'jaxdraft[wandb]'.")


@contextmanager
def _wandb(run: Path, name: str | None, step: int) -> Iterator[Log]:
    require_loggers(["wandb"])
    import wandb

    name = name or run.resolve().name
    settings = yaml.safe_load((run / SETTINGS).read_text())
    project = os.environ.get("WANDB_PROJECT", "jaxdraft")
    # W&B would add the command line, git's remote address and the console, any of which can hold a secret.
    private = wandb.Settings(x_disable_meta=True, disable_git=True, console="off")
    # A resumed run repeats steps, which one W&B run cannot. Each start is a run, in one group.
    with wandb.init(
        project=project, group=name, name=name, dir=run, config=settings, settings=private
    ) as mirror:
        mirror.define_metric("*", step_metric="step")
        yield mirror.log


_LOGGERS = {"tensorboard": _tensorboard, "wandb": _wandb}
