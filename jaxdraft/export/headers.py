"""A drafter's tensors as their safetensors headers give them, with no download of the weights."""

import json
from collections.abc import Collection
from pathlib import Path

import httpx2
import huggingface_hub
import numpy as np
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status

from jaxdraft import files, hub
from jaxdraft.errors import UserError
from jaxdraft.storage.tensor_files import DTYPES, MAX_HEADER_BYTES


def read_headers(source: str | Path, with_values: Collection[str]) -> dict[str, np.ndarray] | None:
    """All but the tensors named are zeros that take no memory. None if the model has no safetensors."""
    if _read(source, hub.WEIGHTS, 0, 8) is not None:
        return _tensors_in(source, hub.WEIGHTS, with_values)
    if not (index := hub.fetch(source, f"{hub.WEIGHTS}.index.json")):
        return None
    shards = files.read_json(index).get("weight_map")
    if not isinstance(shards, dict):
        raise UserError(f"{index} must have a weight_map from tensor names to file names.")
    parts = (_tensors_in(source, shard, with_values) for shard in sorted(set(map(str, shards.values()))))
    return {name: tensor for part in parts for name, tensor in part.items()}


def _tensors_in(source: str | Path, filename: str, with_values: Collection[str]) -> dict[str, np.ndarray]:
    def read(start: int, count: int) -> bytes:
        if (data := _read(source, filename, start, count)) is None:
            raise UserError(f"{source} has no {filename}. Name a whole model in Hugging Face's layout.")
        return data

    tensors = {}
    try:
        size = min(int.from_bytes(read(0, 8), "little"), MAX_HEADER_BYTES)
        for name, entry in json.loads(read(8, size)).items():
            if name == "__metadata__":
                continue
            dtype, (start, stop) = DTYPES.get(entry["dtype"], np.dtype(np.uint8)), entry["data_offsets"]
            if name.rpartition(".")[2] in with_values:
                tensors[name] = np.frombuffer(read(8 + size + start, stop - start), dtype).reshape(
                    entry["shape"]
                )
            else:
                tensors[name] = np.broadcast_to(np.zeros((), dtype), entry["shape"])
    except (ValueError, KeyError, TypeError, AttributeError):
        raise UserError(
            f"{source}/{filename} cannot be read as safetensors. If it is cut short or a Git LFS pointer, "
            "download it again."
        ) from None
    return tensors


def _read(source: str | Path, filename: str, start: int, count: int) -> bytes | None:
    """None if there is no such file."""
    if not (path := Path(source).expanduser() / filename).parent.is_dir():
        if not isinstance(cached := huggingface_hub.try_to_load_from_cache(str(source), filename), str):
            return None if cached else _request(str(source), filename, start, count)
        path = Path(cached)
    if not path.is_file():
        return None
    with path.open("rb") as file:
        file.seek(start)
        return file.read(count)


def _request(model: str, filename: str, start: int, count: int) -> bytes | None:
    url = huggingface_hub.hf_hub_url(model, filename)
    headers = build_hf_headers() | {"range": f"bytes={start}-{start + count - 1}"}
    try:
        with huggingface_hub.get_session().stream("GET", url, headers=headers, timeout=60) as response:
            if response.status_code == httpx2.codes.NOT_FOUND:
                return None
            hf_raise_for_status(response)
            # A mirror may ignore the range, and send the file from its first byte.
            first = 0 if response.status_code == httpx2.codes.PARTIAL_CONTENT else start
            return next(response.iter_bytes(first + count), b"")[first:]
    except huggingface_hub.errors.OfflineModeIsEnabled:
        return None  # As in `hub.fetch`, what is cached stands for the whole model.
    except (httpx2.HTTPError, OSError) as error:
        raise UserError(f"Reading the header of {filename} of {model} failed: {error}. Try again.") from error
