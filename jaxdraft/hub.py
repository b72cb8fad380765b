"""A model's files, from a folder or the Hugging Face hub. Only what is asked for is downloaded.

A model is known by its weights, so a copy is the same model, and two folders of one name may be two.
"""

import functools
import re
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import httpx2
import huggingface_hub
import ml_dtypes
import numpy as np
from huggingface_hub import errors
from safetensors import SafetensorError, safe_open

from jaxdraft import files
from jaxdraft.errors import UserError

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
FINGERPRINT = "target_fingerprint"  # the key under which folders record it
_INDEX = "model.safetensors.index.json"
# An expert's name has a second number. They are left out, as Kimi has 69,000 such matrices.
_FINGERPRINTED = re.compile(r"(?!.*\.\d+\..*\.\d+\.).*\.weight")
_NO_NETWORK = (type(None), errors.OfflineModeIsEnabled, httpx2.ConnectError, httpx2.ConnectTimeout)


def fetch(model: str | Path, filename: str) -> Path | None:
    """A local path to one of the model's files, or None if the model has no such file."""
    folder = Path(model).expanduser()
    if folder.is_dir():
        return folder / filename if (folder / filename).is_file() else None
    if folder.exists():
        raise UserError(f"{model} is a file. Name the model's folder, which holds {CONFIG}.")
    return _download(str(model), filename)


def read_config(model: str | Path) -> dict[str, Any]:
    return files.read_json(_require(model, CONFIG))


def tensor_names(model: str | Path) -> list[str]:
    return list(_shard_of_each_tensor(model))


def tensor_shapes(model: str | Path, names: Iterable[str]) -> dict[str, tuple[int, ...]]:
    shapes: dict[str, tuple[int, ...]] = {}
    for path, held in _by_shard(model, names):
        with _opened(path) as file:
            shapes |= {name: tuple(file.get_slice(name).get_shape()) for name in held}
    return shapes


def read_tensors(model: str | Path, names: Iterable[str]) -> dict[str, np.ndarray]:
    """Reads these tensors in their stored types, and fetches only the shards that hold them."""
    tensors = {}
    for path, held in _by_shard(model, names):
        with _opened(path) as file:
            for name in held:
                stored = file.get_slice(name).get_dtype()
                if stored.startswith(("F4", "F6", "F8")):
                    raise UserError(f"{path} holds {name} quantized, as {stored}. Use an unquantized copy.")
                tensors[name] = file.get_tensor(name)
    return tensors


def full_name(model: str | Path) -> str:
    """The name under which a model is recorded, which finds it from any working folder."""
    folder = Path(model).expanduser()
    return str(folder.resolve()) if folder.is_dir() else str(model)


def is_hub_name(model: str) -> bool:
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", model, re.ASCII)) and not Path(model).is_dir()


def is_at_hand(model: str) -> bool:
    """Whether its config is in a folder or in the hub's local cache."""
    if is_hub_name(model):
        return _cached_folder(model) is not None
    return _holds_a_model(Path(model))


def locate(recorded: str, holder: Path, known_as: str = "") -> str:
    """The full name of the model that the folder `holder` records, although their project may have moved.

    A relative name, or the end of a path that is gone, is looked for in each folder above `holder`.
    `known_as` is its recorded fingerprint, without which the end of a path proves nothing.
    """
    path, holder = Path(recorded), holder.resolve()
    if path.is_absolute() and (_holds_a_model(path) or not known_as):
        return recorded
    ends = [Path(*path.parts[n:]) for n in range(1, len(path.parts))] if path.is_absolute() else [path]
    for folder in (above / end for end in ends for above in holder.parents):
        if folder == holder or not _holds_a_model(folder):
            continue
        if not known_as or _agree(known_as, fingerprint(folder)):
            return full_name(folder)
    return recorded if path.is_absolute() else full_name(recorded)


def fingerprint(model: str | Path) -> str:
    """A digest of each kind of weight, such as all `q_proj`. It downloads nothing, and may be empty.

    Kinds that are quantized or not at hand are left out, so compare two with `same_model`, and not with `==`.
    """
    with suppress(UserError, OSError, ValueError, RuntimeError):  # A recorded name may be any text.
        if folder := _folder_at_hand(str(model)):
            stats = (path.stat() for path in sorted(folder.glob("*.safetensors*")) if path.exists())
            return _fingerprint(folder, *((stat.st_ino, stat.st_size, stat.st_ctime_ns) for stat in stats))
    return ""


def same_weights(one: str, other: str, known_as: str = "", other_known_as: str = "") -> bool | None:
    """None if they cannot be compared. A recorded fingerprint stands for what its name held at the time."""
    return _agree(known_as or fingerprint(one), other_known_as or fingerprint(other))


def same_model(one: str, other: str, known_as: str = "", other_known_as: str = "") -> bool:
    """As `same_weights`, with the names to decide where the weights cannot."""
    if (same := same_weights(one, other, known_as, other_known_as)) is not None:
        return same
    try:
        return Path(one).expanduser().samefile(Path(other).expanduser())
    except (OSError, ValueError, RuntimeError):
        return _short_name(one) == _short_name(other)


def other_model(recorded: str, given: str) -> str:
    """Words for a message that follow "was made for"."""
    if full_name(given) == recorded:
        return f"other weights than {given} has now"
    return f"{recorded}, and {given} is another model"


def _require(model: str | Path, filename: str) -> Path:
    if path := fetch(model, filename):
        return path
    raise UserError(
        f"{model} has no {filename}{_cache_remark(model)}. Name a whole model in Hugging Face's layout."
    )


def _cache_remark(model: str | Path) -> str:
    return "" if Path(model).expanduser().is_dir() else " (on the hub or, when offline, in the local cache)"


def _download(model: str, filename: str) -> Path | None:
    try:
        return Path(huggingface_hub.hf_hub_download(model, filename))
    except errors.HFValidationError:
        raise UserError(f"{model} is neither a folder nor a Hugging Face name like owner/model.") from None
    except errors.RemoteEntryNotFoundError:
        return None
    except errors.GatedRepoError as error:
        raise UserError(
            f"{model} is gated. Accept its terms on its Hugging Face page, then run `hf auth login`."
        ) from error
    except errors.RepositoryNotFoundError as error:
        raise UserError(
            f"{model} is not a folder, and the Hugging Face hub has no such model. "
            "Check the name; if the model is private, run `hf auth login`."
        ) from error
    except errors.LocalEntryNotFoundError as error:
        if huggingface_hub.try_to_load_from_cache(model, filename) is huggingface_hub._CACHED_NO_EXIST:
            return None
        if not isinstance(error.__cause__, _NO_NETWORK):
            raise UserError(
                f"The Hugging Face hub did not say whether {model} has {filename}: {error.__cause__}. Try "
                "again, or set HF_HUB_OFFLINE=1 if the whole model is in the local cache."
            ) from error
        # Offline, a cached model stands for the whole model, as it does for transformers.
        if _cached_folder(model):
            return None
        raise UserError(
            f"{model} is not a folder or in the local cache, and the Hugging Face hub cannot be reached. "
            "Check the name, the network and HF_HUB_OFFLINE."
        ) from error
    except (errors.HTTPError, OSError) as error:
        raise UserError(f"Downloading {filename} of {model} failed: {error}. Try again.") from error


def _by_shard(model: str | Path, names: Iterable[str]) -> list[tuple[Path, list[str]]]:
    shards, wanted = _shard_of_each_tensor(model), defaultdict(list)
    for name in names:
        if name not in shards:
            raise UserError(f"{model} has no tensor named {name}. Its weights do not fit its {CONFIG}.")
        wanted[shards[name]].append(name)
    return [(_require(model, shard), held) for shard, held in wanted.items()]


def _shard_of_each_tensor(model: str | Path) -> dict[str, str]:
    # transformers, too, prefers the single file where a folder has both.
    if path := fetch(model, WEIGHTS):
        with _opened(path) as file:
            return dict.fromkeys(file.keys(), WEIGHTS)
    if not (index := fetch(model, _INDEX)):
        raise UserError(
            f"{model} has neither {WEIGHTS} nor {_INDEX}{_cache_remark(model)}. "
            "Weights in another format must be saved as safetensors first."
        )
    shards = files.read_json(index).get("weight_map")
    if not isinstance(shards, dict) or not all(isinstance(shard, str) for shard in shards.values()):
        raise UserError(f"{index} must have a weight_map from tensor names to file names.")
    return shards


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, "numpy") as file:
            yield file
    except (SafetensorError, OSError) as error:
        raise UserError(
            f"{path} cannot be read as safetensors: {error}. If it is cut short or a Git LFS pointer, "
            "download it again."
        ) from error


def _holds_a_model(folder: Path) -> bool:
    try:
        return (folder / CONFIG).is_file()
    except OSError:  # Such as another user's home, on the host where a drafter was trained.
        return False


def _folder_at_hand(model: str) -> Path | None:
    if not is_hub_name(model):
        return Path(model).expanduser() if Path(model).expanduser().is_dir() else None
    return _cached_folder(model)


def _cached_folder(model: str) -> Path | None:
    config = huggingface_hub.try_to_load_from_cache(model, CONFIG)
    return Path(config).parent if isinstance(config, str) else None


@functools.cache
def _fingerprint(folder: Path, *_stamps: object) -> str:
    rows: dict[str, bytes] = {}
    kinds, shards = defaultdict(list), defaultdict(list)
    for name, shard in sorted(_shard_of_each_tensor(folder).items()):
        if _FINGERPRINTED.fullmatch(name):
            kinds[re.sub(r"\.\d+\.", ".", name)].append(name)
            shards[folder / shard].append(name)
    for path, names in shards.items():
        with suppress(UserError), _opened(path) as file:
            rows |= {name: row for name in names if (row := _middle_row(file, name))}
    return " ".join(
        f"{zlib.crc32(kind.encode()):08x}:{zlib.crc32(b''.join(rows[name] for name in names)):08x}"
        for kind, names in kinds.items()
        if all(name in rows for name in names)
    )


def _middle_row(file: Any, name: str) -> bytes:
    """Rounded so that a copy in another float type has the same."""
    tensor = file.get_slice(name)
    shape, in_a_layer = tensor.get_shape(), re.search(r"\.\d+\.", name)
    # Quantizers fold their scales into the layers' norms.
    if tensor.get_dtype() not in ("F32", "F16", "BF16") or len(shape) not in (2, 2 if in_a_layer else 1):
        return b""
    row = tensor[:] if len(shape) == 1 else tensor[shape[0] // 2 : shape[0] // 2 + 1]
    with np.errstate(over="ignore"):
        return row.astype(ml_dtypes.bfloat16).astype("<f2").tobytes()


def _agree(one: str, other: str) -> bool | None:
    ours, theirs = (dict(part.partition(":")[::2] for part in each.split()) for each in (one, other))
    common = ours.keys() & theirs.keys()
    return all(ours[kind] == theirs[kind] for kind in common) if common else None


def _short_name(model: str) -> str:
    path = Path(model.lower())
    # The hub's cache keeps a model in models--<owner>--<name>/snapshots/<commit>.
    return (path.parent.parent if path.parent.name == "snapshots" else path).name.split("--")[-1]
