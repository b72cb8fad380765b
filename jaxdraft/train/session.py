"""From settings, features and a first drafter to a finished run."""

import dataclasses
import hashlib
import importlib.metadata
import platform
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
import yaml
from jax.sharding import Mesh

from jaxdraft import console, files
from jaxdraft.config.train import TrainSettings
from jaxdraft.data.example import FeatureSet
from jaxdraft.data.rows import RowReader
from jaxdraft.data.skips import Skips
from jaxdraft.errors import UserError
from jaxdraft.models.architecture import DrafterConfig, TargetConfig
from jaxdraft.models.drafter import DRAFT_IDS
from jaxdraft.models.teacher import TargetEnds
from jaxdraft.sharding import barrier
from jaxdraft.train import memory
from jaxdraft.train.assemble import build_step, build_validator, present_kernel
from jaxdraft.train.checkpoint import RUN, Checkpoints
from jaxdraft.train.head import HostWeights, freeze
from jaxdraft.train.loop import Loop
from jaxdraft.train.metrics import open_log
from jaxdraft.train.report import SETTINGS, write_report
from jaxdraft.train.step import Step
from jaxdraft.train.summary import Summary
from jaxdraft.train.timetable import Grouping, Position, Split, Timetable, cut_for_rows, plan_timetable

# A run that changed one of these would not be the same run: its rows or its state would mean something else.
_FIXED_SETTINGS = (
    *("seed", "total_seq_len", "batch_size", "ttt_steps", "train_data_ratio"),
    *("train_lm_head", "optimizer"),
)
_PACKAGES = ("jaxdraft", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "grain", "numpy")


@dataclass(frozen=True)
class Session:
    settings: TrainSettings
    mesh: Mesh
    target: TargetConfig
    ends: TargetEnds
    features: FeatureSet
    split: Split
    skips: Skips
    config: DrafterConfig
    weights: HostWeights

    def train(self) -> None:
        """Starts the run, or resumes it. A folder is claimed only once all is ready for step 1, so a refusal
        leaves every setting free to change."""
        settings, folder, leader = self.settings, self.settings.save_path, jax.process_index() == 0
        with ExitStack() as stack:
            if RUN.holds(folder) and leader:
                stack.enter_context(files.locked(folder))
            identity, resuming = self._identity(), RUN.holds(folder)
            if resuming:
                grouping = Grouping(**RUN.claim(folder, identity)["grouping"])
            else:
                files.require_empty(folder)
                grouping = Grouping.choose(settings, self.mesh.size)
            pieces = cut_for_rows(self.features.index, self.split.training, settings, self.config.windows)
            timetable = plan_timetable(pieces, settings, grouping, Position())
            summary = Summary.of(self.features.index, self.split, timetable, self.mesh.size)
            console.note(summary.text())
            summary.warn(settings)

            kernel = present_kernel(settings, self.config)
            step = build_step(
                settings, self.config, self.target, self.mesh, kernel, timetable.first_epoch.anchors
            )
            budget = memory.free_device_bytes()
            checkpoints = Checkpoints(folder, settings.keep_checkpoints)
            state, start = checkpoints.restore(
                step.abstract_state(), step.abstract_frozen(self.features.info).weights
            ) or (None, Position())
            if start.step:
                timetable = plan_timetable(pieces, settings, grouping, start)
                console.note(f"Resuming after step {start.step:,} of {timetable.last_step:,}.")
            if not len(timetable.step_ends):
                console.note(f"{folder} is trained already. A larger --epochs or --max-steps goes on.")
                return
            loop = self._loop(self._compile(step, budget), timetable, checkpoints)
            state = state or step.start(self.weights)

            barrier("folder checked")
            if leader and not resuming:
                stack.enter_context(files.locked(folder))
                RUN.claim(
                    folder,
                    identity | {"target": dataclasses.asdict(self.target), "grouping": grouping._asdict()},
                )
            if leader:
                self._record_settings()
                stack.callback(write_report, folder)
            loop.run(state, stack.enter_context(open_log(settings, start.step)) if leader else lambda _: None)
            self.skips.report(len(self.features.index.lengths))

    def _compile(self, step: Step, budget: float) -> memory.Compiled:
        info, settings = self.features.info, self.settings
        compiled = memory.compile_to_fit(
            step, settings.total_seq_len, info, budget, settings.chunk_size is None
        )
        needed = f"{compiled.peak_bytes / memory.GIB:.3g} GiB a device"
        if compiled.peak_bytes > budget:
            raise UserError(
                f"The step needs {needed}, and {budget / memory.GIB:.1f} GiB is free. If a server still "
                f"holds the cards, stop it. {memory.advice(compiled, info, budget)}"
            )
        console.note(
            f"{step.trained_parameters:,} trained parameters on {self.mesh.size} x "
            f"{self.mesh.devices.flat[0].device_kind}, in {step.dtype.name}. The step needs {needed}, with "
            f"chunks of {compiled.step.unroll.chunk_size:,} anchors."
        )
        return compiled

    def _loop(self, compiled: memory.Compiled, timetable: Timetable, checkpoints: Checkpoints) -> Loop:
        step, normed = compiled.step, self.features.info.last_state_normed
        frozen = freeze(self.weights, set(step.roles), self.ends, normed, step.dtype, self.mesh)
        reader = RowReader(self.features, timetable.rows, self.config.vocab_size, self.skips)
        validator = None
        if len(samples := self.split.validation):
            unroll, ends = step.unroll, self.ends
            validator = build_validator(
                self.settings, unroll, self.mesh, self.features, samples, ends, self.skips
            )
        return Loop(self.settings, compiled, timetable, reader, frozen, validator, checkpoints)

    def _identity(self) -> dict[str, Any]:
        index, draft_ids = self.features.index, np.asarray(self.weights[DRAFT_IDS], np.int64)
        spread = self.split.training[:: -(-len(self.split.training) // 64)].tolist()
        tokens = [np.asarray(self.features.sample(number).token_ids, np.int64) for number in spread]
        return {
            "drafter": dataclasses.asdict(self.config),
            "settings": {name: getattr(self.settings, name) for name in _FIXED_SETTINGS},
            "the data set": f"{len(index.lengths)} samples {_digest(index.lengths, index.spans, *tokens)}",
            "the draft vocabulary": _digest(draft_ids),
            "the target's output layer": _digest(np.asarray(self.ends.head[:64], np.float32)),
        }

    def _record_settings(self) -> None:
        versions = {name: importlib.metadata.version(name) for name in _PACKAGES}
        files.write_json(
            self.settings.save_path / "versions.json", versions | {"python": platform.python_version()}
        )
        files.write_text(self.settings.save_path / SETTINGS, yaml.safe_dump(self.settings.plain()))


def _digest(*arrays: np.ndarray) -> str:
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(array.tobytes())
    return f"#{digest.hexdigest()[:12]}"
