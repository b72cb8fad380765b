"""`jaxdraft run` with a made-up target, and a trainer that only writes down the rows that it is given."""

import functools
import json
import zlib
from dataclasses import dataclass, field
from types import SimpleNamespace

import numpy as np

from jaxdraft import hub
from jaxdraft.backends import BuiltinBackend, VllmBackend
from jaxdraft.backends.base import probe_record, probe_sample
from jaxdraft.cli.main import parse_command
from jaxdraft.data.batches import RowReader
from jaxdraft.data.dataset import Example, Sample
from jaxdraft.data.schedule import Position
from jaxdraft.errors import BadSample, UserError
from jaxdraft.pipeline.run import run
from jaxdraft.runs.folder import BUDGET, CHECKPOINTS, RUN
from jaxdraft.train.spec import run_manifest
from tests.support import parity
from tests.support.training import briefly

# A sample that ends with one of these is refused, or gets a state that is not finite.
REFUSED, NOT_FINITE = 158, 159
TOO_LONG = 300  # tokens
ROW = 64
FLAGS = ["--target", parity.TARGET, "--total-seq-len", ROW, "--hidden-states-dtype", "float32"]
TOKEN_BYTES = 4 * 40 * 4 + 5  # at most


def sample(random, length, fault=None):
    ids = random.integers(3, REFUSED, TOO_LONG if fault == TOO_LONG else length).astype(np.int32)
    if fault in (REFUSED, NOT_FINITE):
        ids[-1] = fault
    return Sample(ids, np.arange(len(ids)) >= len(ids) // 2)


def chats(random, count, replies):
    """A sample for each reply, with the history before it."""
    histories = random.integers(3, REFUSED, (count, 24 * replies)).astype(np.int32)
    ends = range(24, 24 * replies + 1, 24)
    return [Sample(ids[:end], np.arange(end) >= end - 12) for ids in histories for end in ends]


def budget(tokens):
    return ["--max-store-gib", tokens * TOKEN_BYTES / 2**30]


def on_disk(folder, but=None):
    paths = (path for path in folder.rglob("*") if path.name != but)
    return {path: path.is_file() and path.read_bytes() for path in paths}


class Killed(BaseException):
    pass


@dataclass
class Rig:
    devices: int = 1
    lives: float = np.inf  # the samples and steps until the process is killed
    asked: list = field(default_factory=list)  # the samples that went to the target
    starts: int = 0  # of the trainer, with steps to take

    def install(self, patch):
        for backend in (BuiltinBackend, VllmBackend):
            patch.setattr(backend, "hidden_states", lambda *given: _hidden_states(self, *given))
            patch.setattr(backend, "probe", lambda own: probe_record(_example(own, probe_sample(own.config))))
        patch.setattr("jaxdraft.train.trainer._run", self._train)
        patch.setattr("jaxdraft.train.trainer.check_features", lambda *_: None)
        patch.setattr("jaxdraft.train.trainer.start_devices", lambda _: SimpleNamespace(size=self.devices))
        patch.setattr("jaxdraft.pipeline.rotation.jax", SimpleNamespace(device_count=lambda: self.devices))
        patch.setattr(
            "jaxdraft.pipeline.rotation.resume_position", lambda settings: _position(settings.save_path)
        )
        patch.setattr(hub, "fingerprint", functools.cache(hub.fingerprint))
        patch.setattr("os.fsync", lambda _: None)
        return self

    def run(self, folder, *flags):
        """Returns what it shows."""
        words, shown = ["run", *FLAGS, "--save-path", folder, "--stop-after", "train", *briefly(*flags)], []
        run(parse_command(list(map(str, words)))[1], shown.append)
        return "".join(shown)

    def live(self):
        self.lives -= 1
        if self.lives < 0:
            self.lives = np.inf
            raise Killed

    def _train(self, plan, _, head, features, skips):
        settings = plan.settings
        folder, start = settings.save_path, _position(settings.save_path)
        manifest = run_manifest(plan, head, features)
        if (settings.max_steps or np.inf) < start.step:
            raise UserError("beyond this command's --max-steps")
        data_schedule = plan.schedule_from(start)
        count = data_schedule.steps_at_hand(features)
        RUN.write(folder, manifest)
        reader = RowReader(features, data_schedule.rows, 160, skips)
        held = [(n, 0, features.index.lengths[n]) for n in plan.split.validation.tolist()]
        validation = [isinstance(each, Example) and _sum(vars(each).values()) for each in features.read(held)]
        (folder / "validation").write_text(json.dumps(validation))
        self.starts += bool(data_schedule.steps()[:count])
        for step in data_schedule.steps()[:count]:
            self.live()
            rows = [_sum(reader.read(row, ROW)) for row in step.rows]
            (path := folder / CHECKPOINTS / str(step.number)).mkdir(parents=True)
            (path / "step").write_text(json.dumps([step.number, step.end, step.learning_rate, rows]))
        if _position(folder).step == data_schedule.last_step:
            (folder / BUDGET).touch()


def trained(run):
    """Each step's number, last row, learning rate and rows."""
    return sorted(json.loads(path.read_text()) for path in run.glob(f"{CHECKPOINTS}/*/step"))


def validated(run):
    return json.loads((run / "validation").read_text())


def _position(run):
    return Position(*max(trained(run), default=(0, 0))[:2])


def _sum(arrays):
    return zlib.crc32(b"".join(array.tobytes() for array in arrays))


def _hidden_states(rig, backend, samples):
    for number, each in samples:
        rig.live()
        rig.asked.append(each)
        yield number, BadSample("refused") if each.token_ids[-1] == REFUSED else _example(backend, each)


def _example(backend, each):
    config = backend.config
    channels = np.outer([*backend.boundaries, config.num_layers], np.arange(1, config.layer.hidden_size + 1))
    states = np.sin(each.token_ids.cumsum()[:, None, None] * channels).astype(np.float32)
    if each.token_ids[-1] == NOT_FINITE:
        states[-1, 0, 0] = np.nan
    return Example(each.token_ids, each.loss_mask, states[:, :-1], states[:, -1])
