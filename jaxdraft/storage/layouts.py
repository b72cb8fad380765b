"""Where speculators and SpecForge put a sample's tokens and states, and what their conventions are.

A dump can have a million files, so paths stay text until one is opened, and a pattern runs over many names.
"""

import bisect
import itertools
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
import pyarrow as pa

from jaxdraft import console, files, hub
from jaxdraft.data.codecs import BFLOAT16
from jaxdraft.data.dataset import Sample
from jaxdraft.errors import BadSample, DamagedFile, UserError
from jaxdraft.storage import torch_files
from jaxdraft.storage.tensor_files import StoredArray, open_tensors
from jaxdraft.storage.torch_files import Tensor

_TORCH_FILE = re.compile(r"[^.].*\.(pt|ckpt)(\.gz)?", re.IGNORECASE)

_PEER_STEM = re.compile(r"data_\d+")
_PROBED_FILES = 100
_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"
_STATE_DTYPES = (BFLOAT16, np.float16, np.float32)


class Form(NamedTuple):
    """What all samples of a dump must share."""

    num_boundaries: int
    hidden_size: int
    last_state_normed: bool

    def __str__(self) -> str:
        side = "after" if self.last_state_normed else "before"
        return (
            f"{self.num_boundaries} auxiliary states of {self.hidden_size} and a last state {side} the norm"
        )


@dataclass(frozen=True)
class Record(Sample):
    """A dumped sample, whose states are still in their file.

    A token's rows in `states`, laid end to end, are its auxiliary states and then its last state.
    """

    states: tuple[Tensor | StoredArray, ...]
    form: Form


class Layout(Protocol):
    """A dump's samples in order, the bad ones included."""

    paths: list[str]  # each sample's file
    shared_paths: list[Path]  # the other files that samples are read from

    def open(self, number: int) -> Record:
        """Raises `BadSample` or `DamagedFile`."""

    def origin(self, num_boundaries: int) -> tuple[str | None, tuple[int, ...] | None]:
        """The target and the auxiliary boundaries, where the dump records them."""


def holds_dump(path: Path) -> bool:
    with suppress(OSError), os.scandir(path) as entries:  # This spares listing a large folder to its end.
        if any(_PEER_STEM.match(e.name) and _TORCH_FILE.fullmatch(e.name) and e.is_file() for e in entries):
            return True
    names = (folder + name for folder, names in _torch_file_names(path) for name in names)
    return _is_arrow_dump(path) or _any_sample(names)


def find_layout(path: Path) -> Layout:
    return _ArrowLayout(path) if _is_arrow_dump(path) else _TorchLayout(path)


class _TorchLayout:
    """speculators 0.3 and SpecForge: a PyTorch file a sample, in any depth of folders."""

    def __init__(self, root: Path) -> None:
        self._root = root
        # Names that differ only in their numbers form a series. A damaged file in a series of samples is a
        # bad sample, while vocabularies and checkpoints are not samples at all.
        series, folders = defaultdict(list), defaultdict(list)
        for folder, names in _torch_file_names(root):
            keys = _series_of(names)
            for name, key in zip(names, keys, strict=True):
                series[key].append(folder + name)
            for key in set(keys):
                folders[key].append(folder)
        chosen = [key for key, names in series.items() if _any_sample(names)]
        found = itertools.chain.from_iterable(series[key] for key in chosen)
        self._folders = in_natural_order(list({folder for key in chosen for folder in folders[key]}))
        self.paths = in_natural_order(list(found))
        self.shared_paths: list[Path] = []

    def open(self, number: int) -> Record:
        fields = torch_files.describe(Path(self.paths[number]))
        if not isinstance(fields, dict):
            raise BadSample("it does not hold a dictionary of tensors")
        token_ids, mask = (_tensor(fields.get(name), name, 1).read() for name in ("input_ids", "loss_mask"))
        if isinstance(listed := fields.get("hidden_states"), (list, tuple)):
            states = [_tensor(part, "hidden_states", 2) for part in listed]
            if len({part.shape[1] for part in states}) != 1:
                raise BadSample("its hidden_states are not of one width")
            return _record(token_ids, mask, states, Form(len(states) - 1, states[0].shape[1], False))

        # `hidden_state` is the last state, normed, to SpecForge, and the auxiliary ones to old speculators.
        specforge = "aux_hidden_state" in fields
        if not specforge and "target" not in fields:
            raise BadSample("it has no aux_hidden_state, no list of hidden_states and no target")
        names = ("aux_hidden_state", "hidden_state") if specforge else ("hidden_state", "target")
        aux, last = (_tensor(fields.get(name), name, 2) for name in names)
        boundaries, rest = divmod(aux.shape[1], max(1, last.shape[1]))
        if rest:
            raise BadSample(f"its {names[0]} is {aux.shape[1]} wide, which is no multiple of {last.shape[1]}")
        return _record(token_ids, mask, [aux, last], Form(boundaries, last.shape[1], specforge))

    def origin(self, num_boundaries: int) -> tuple[str | None, tuple[int, ...] | None]:
        configs = {self._config_of(folder): folder for folder in map(Path, self._folders)}
        origins = {path: _read_data_config(path, num_boundaries) for path in configs if path}
        if not origins:
            return None, None
        # One that names a target, if any does.
        first, (target, boundaries) = min(origins.items(), key=lambda each: each[1][0] is None)
        for path, (other_target, other_boundaries) in origins.items():
            if other_boundaries != boundaries:
                raise UserError(f"{first} and {path} name different layers. Train on one of these dumps.")
            if target and other_target and not hub.same_model(target, other_target):
                raise UserError(
                    f"{first} names the target {target}, and {path} names {other_target}. Train on one of "
                    "these dumps, or if the model is the same, give it one name in both files."
                )
        if None in configs:
            console.warn(
                f"{configs[None]} has no data_config.json, so its layers are unknown. "
                f"{first} records the boundaries {list(boundaries)}."
            )
            return target, None
        return target, boundaries

    def _config_of(self, folder: Path) -> Path | None:
        inside = [parent for parent in folder.parents if parent.is_relative_to(self._root)]
        candidates = (parent / "data_config.json" for parent in (folder, *inside))
        return next((path for path in candidates if path.is_file()), None)


class _ArrowLayout:
    """speculators 0.9: tokens and masks in a `datasets` folder, and a safetensors file of states a row."""

    def __init__(self, folder: Path) -> None:
        state = folder / "state.json"
        try:
            self.shared_paths = [folder / file["filename"] for file in files.read_json(state)["_data_files"]]
        except (KeyError, TypeError) as error:
            raise UserError(f"{state} does not list the Arrow files. Restore it.") from error
        self._batches = [batch for path in self.shared_paths for batch in _read_batches(path)]
        self._starts = [0, *itertools.accumulate(map(len, self._batches))]
        self.paths = [f"{folder}/hidden_states/hs_{row}.safetensors" for row in range(self._starts[-1])]

    def open(self, number: int) -> Record:
        batch = bisect.bisect(self._starts, number) - 1
        cells = [column[number - self._starts[batch]] for column in self._batches[batch].columns]
        if not all(cell.is_valid for cell in cells):
            raise BadSample(f"row {number} of the Arrow table has no input_ids or no loss_mask")
        token_ids, mask = (cell.values.to_numpy(zero_copy_only=False) for cell in cells)
        tensors = open_tensors(Path(self.paths[number]))
        for name, dimensions in (("hidden_states", 3), ("token_ids", 1)):
            if name not in tensors or len(tensors[name].shape) != dimensions:
                raise BadSample(f"it has no {dimensions}-dimensional tensor named {name}")
        if not np.array_equal(tensors["token_ids"][:], token_ids):
            raise BadSample(f"its token ids differ from those in row {number} of the Arrow table")
        states = tensors["hidden_states"]
        return _record(token_ids, mask, [states], Form(states.shape[1] - 1, states.shape[2], False))

    def origin(self, num_boundaries: int) -> tuple[None, None]:
        return None, None


def _record(token_ids: np.ndarray, mask: np.ndarray, states: list, form: Form) -> Record:
    if token_ids.ndim != 1 or token_ids.dtype.kind not in "iu":
        raise BadSample("its token ids are not a list of integers")
    if len(token_ids) == 0:
        raise BadSample("it has no tokens")
    if mask.shape != token_ids.shape:
        raise BadSample(f"it has {len(token_ids)} token ids but a loss mask of shape {list(mask.shape)}")
    if not ((mask == 0) | (mask == 1)).all():
        raise BadSample("its loss mask holds values other than 0 and 1")
    for part in states:
        if part.shape[0] != len(token_ids):
            raise BadSample(f"it has {len(token_ids)} token ids but {part.shape[0]} rows of hidden states")
        if part.dtype not in _STATE_DTYPES:
            raise BadSample(f"its hidden states are {part.dtype}, not bfloat16, float16 or float32")
    if form.num_boundaries < 1 or form.hidden_size < 1:
        raise BadSample("it has no auxiliary states")
    return Record(token_ids, mask.astype(bool), tuple(states), form)


def _tensor(value: Any, name: str, dimensions: int) -> Tensor:
    if not isinstance(value, Tensor):
        raise BadSample(f"it has no tensor named {name}")
    if len(value.shape) == dimensions + 1 and value.shape[0] == 1:
        return value.unbatched()
    if len(value.shape) != dimensions:
        raise BadSample(f"its {name} has the shape {list(value.shape)}")
    return value


def _read_data_config(path: Path, num_boundaries: int) -> tuple[str | None, tuple[int, ...]]:
    config = files.read_json(path)
    advice = "Fix it, or move it away and give --target-layer-ids."
    match config:
        case {"hidden_states": {"layer_ids": [*ids]}} if all(type(i) is int and i >= 0 for i in ids):
            if len(ids) != num_boundaries + 1:
                raise UserError(
                    f"{path} names {len(ids)} layers, and the samples have {num_boundaries + 1}. {advice}"
                )
        case _:
            raise UserError(f"{path} has no list of layer numbers under hidden_states.layer_ids. {advice}")
    # speculators 0.3 names the layer whose output it took, and the last one is the teacher's.
    boundaries = tuple(layer + 1 for layer in ids[:-1])
    match config:
        case {"model": {"target_model_path": str(target)}}:
            return target or None, boundaries
    return None, boundaries


def _read_batches(path: Path) -> list[pa.RecordBatch]:
    """The columns stay mapped, and outlive the open file."""
    try:
        with pa.memory_map(str(path)) as source:
            batches = [batch.select(["input_ids", "loss_mask"]) for batch in pa.ipc.open_stream(source)]
            # Arrow takes a file that was cut between two batches for a shorter table.
            if source.read_at(8, source.size() - 8) != _END_OF_STREAM:
                raise ValueError("it is cut short")
        for batch in batches:
            batch.validate(full=True)
            if not all(hasattr(kind, "value_type") for kind in batch.schema.types):
                raise TypeError("they are not lists")
    except (OSError, KeyError, TypeError, ValueError, pa.ArrowException) as error:
        raise UserError(
            f"{path} is not a whole Arrow stream with input_ids and loss_mask ({error}). Copy it again."
        ) from error
    return batches


def _is_arrow_dump(path: Path) -> bool:
    return (path / "state.json").is_file() and (path / "hidden_states").is_dir()


def _any_sample(names: Iterable[str]) -> bool:
    probed = map(Path, itertools.islice(names, _PROBED_FILES))
    return any(_PEER_STEM.match(path.name) or _holds_sample(path) for path in probed)


def _holds_sample(path: Path) -> bool:
    try:
        fields = torch_files.describe(path)
    except DamagedFile:
        return False
    return isinstance(fields, dict) and "input_ids" in fields and any("hidden" in str(key) for key in fields)


def _torch_file_names(root: Path) -> Iterator[tuple[str, list[str]]]:
    """Each folder, with its closing slash, and the names in it.

    Follows links, since large dumps are spread over disks, and enters each real folder once.
    """
    if root.is_file() and _TORCH_FILE.fullmatch(root.name):
        yield f"{root.parent}/", [root.name]

    def refuse(error: OSError) -> None:
        if not isinstance(error, (NotADirectoryError, FileNotFoundError)):
            raise UserError(f"{error.filename} cannot be read: {error.strerror}.")

    entered = set()
    for folder, subfolders, names in os.walk(root, onerror=refuse, followlinks=True):
        if (real := Path(folder).resolve()) in entered:
            subfolders.clear()
            continue
        entered.add(real)
        subfolders[:] = sorted(sub for sub in subfolders if not sub.startswith(".") and sub != "lost+found")
        # `gzip --keep` leaves a sample twice.
        if copies := {name[:-3] for name in names if name.endswith(".gz")}:
            copies = {f"{name}.gz" for name in copies.intersection(names)}
            names = [name for name in names if name not in copies]
        if names := sorted(filter(_TORCH_FILE.fullmatch, names)):
            yield f"{folder}/", names


def _series_of(names: list[str]) -> list[str]:
    """Each name up to its first dot, with every number as 0."""
    return re.sub(r"\d+", "0", "\0".join([name.partition(".")[0] for name in names])).split("\0")


def in_natural_order(names: list[str]) -> list[str]:
    """As `files.natural_order` sorts them."""
    names = sorted(names)
    shared = os.path.commonprefix(names[:1] + names[-1:]).rfind("/") + 1  # noqa: RUF071
    parts = re.split(r"(\d+)", "\0".join([name[shared:] for name in names]))
    parts[1::2] = [digits.zfill(20) for digits in parts[1::2]]
    keys = "".join(parts).split("\0")
    return [names[number] for number in sorted(range(len(names)), key=keys.__getitem__)]
