"""Storing the states that the target has at hand as it writes the replies. `extract` adds what is missing."""

import shutil
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from pathlib import Path

from jaxdraft import console
from jaxdraft.config.extract import ExtractSettings
from jaxdraft.data.example import Example
from jaxdraft.data.store.features import STORE, store_bytes
from jaxdraft.data.store.manifest import holds_store
from jaxdraft.errors import BadSample, UserError
from jaxdraft.features.control import control_difference
from jaxdraft.features.source import other_states, source_info
from jaxdraft.jobs.extract import open_writer
from jaxdraft.models.architecture import TargetConfig

_SHARE_OF_FREE_DISK = 0.95  # The replies need room too, and cost more to make again.


class ReplyStates:
    """Fills the store of `settings` up to `budget` bytes. `control` is that of the run's stores."""

    def __init__(
        self, settings: ExtractSettings, target: TargetConfig, budget: float, control: str | None
    ) -> None:
        self._settings, self._target, self._budget, self._control = settings, target, budget, control
        self._boundaries = target.boundaries(settings.target_layer_ids)
        self._writer = open_writer(settings, target)
        self._stack, self._is_open, self._is_full = ExitStack(), False, False
        if holds_store(settings.save_path):  # A new one is claimed only once there are states for it.
            self._open()

    def begin(self, control: str) -> None:
        """Refuses a target that does not give the states that are stored already."""
        settings, boundaries = self._settings, self._boundaries
        recorded = self._writer.manifest.get("control") or self._control or control
        if difference := control_difference(recorded, control, boundaries):
            job, served = str(settings.save_path.parent), bool(settings.vllm_endpoint)
            raise other_states(job, difference, self._target, boundaries, served)
        self._open()
        self._writer.manifest["control"] = recorded
        free = _SHARE_OF_FREE_DISK * shutil.disk_usage(settings.save_path).free
        self._budget = min(self._budget, self._writer.stored_bytes + free)

    def add(self, example: Example) -> None:
        # Before version 3, a store shares a sample's last row, which a server's reply has only as padding.
        if self._is_full or (self._settings.vllm_endpoint and self._writer.manifest["version"] < 3):
            return
        info, storage = source_info(self._target, self._boundaries), self._settings.hidden_states_dtype
        most = store_bytes(info, len(example.token_ids), example.loss_mask.sum(), storage)
        if self._writer.stored_bytes + most > self._budget:
            self._is_full = True
            console.note("The features do not fit, so no more are stored while the replies are written.")
            return
        with suppress(BadSample):  # `extract` meets the sample again, and lists it with its place.
            self._writer.add(example)

    def close(self) -> None:
        self._stack.close()

    def _open(self) -> None:
        if not self._is_open:
            self._stack.enter_context(self._writer)
            self._is_open = True


def recorded_control(stores: Iterable[Path], boundaries: tuple[int, ...]) -> str | None:
    """The states that one of these stores has for the control prompt, at these boundaries."""
    for folder in stores:
        with suppress(UserError):  # It is another trainer's dump, is yet to be made, or will be mended.
            manifest = STORE.read(folder)
            if manifest.get("control") and manifest.get("boundaries") == list(boundaries):
                return manifest["control"]
    return None
