"""The draft vocabulary: the target's ids that the drafter can propose, always in ascending order."""

import hashlib
import itertools
import math
import tokenize
from collections.abc import Iterable
from functools import partial
from pathlib import Path

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxdraft.data.dataset import Dataset, Sample, require_known_ids, stray_id
from jaxdraft.errors import DamagedFile, UserError
from jaxdraft.storage import torch_files
from jaxdraft.storage.tensor_files import DiskCache, read_bytes

DraftIds = Int[np.ndarray, "draft_vocab"]

_SAMPLES_AT_ONCE, _SAMPLES_FOR_COVERAGE = 64, 512


def count_draft_ids(
    samples: Dataset,
    numbers: Iterable[int],
    vocab_size: int,
    draft_vocab_size: int,
    weights: Float[np.ndarray, "samples"] | None = None,
    kept: DraftIds | None = None,
) -> DraftIds:
    """The ids that the numbered samples supervise most often. Ties, and unused slots, go to lower ids.

    `weights` says how often each sample of the whole set counts.
    """
    chosen = np.fromiter(numbers, np.int64)
    times = np.ones(len(chosen)) if weights is None else weights[chosen]
    counts = np.zeros(vocab_size)
    for weight in np.unique(times):
        counts += weight * _kept_count(samples, chosen[times == weight], vocab_size)
    return most_frequent(counts, draft_vocab_size, kept)


def most_frequent(counts: np.ndarray, draft_vocab_size: int, kept: DraftIds | None = None) -> DraftIds:
    """The `kept` ids come before all others."""
    if kept is not None:
        counts = np.where(np.isin(np.arange(len(counts)), kept), np.inf, counts)
    return np.sort(np.argsort(-counts, kind="stable")[:draft_vocab_size])


def coverage(samples: Dataset, numbers: np.ndarray, draft_ids: DraftIds) -> float:
    """The share of the numbered samples' reply tokens that can be drafted. Of many, it reads only some."""
    spread, sums = numbers[:: math.ceil(len(numbers) / _SAMPLES_FOR_COVERAGE)], np.zeros(2, int)
    for _, sample in samples.samples(spread.tolist()):
        replies = sample.token_ids[sample.loss_mask]
        sums += (draft_ids.take(draft_ids.searchsorted(replies), mode="clip") == replies).sum(), len(replies)
    return float(sums[0] / max(sums[1], 1))


def stored_draft_ids(folder: Path, vocab_size: int, draft_vocab_size: int | None) -> DraftIds | None:
    """The draft vocabulary that a dump brings, if it has the given size, or any size for None.

    Maps come first, and then speculators' token counts.
    """
    folder = Path(folder)
    if draft_vocab_size is not None and draft_vocab_size >= vocab_size:
        return None
    found: dict[int, DraftIds] = {}
    for d2t, t2d in _map_files(folder, draft_vocab_size):
        ids = read_draft_ids(d2t, t2d if t2d.is_file() else None, vocab_size)
        if draft_vocab_size == len(ids):
            return ids
        found.setdefault(len(ids), ids)
    if draft_vocab_size is not None:
        counts = folder / "token_freq.pt"
        return most_frequent(_read_counts(counts, vocab_size), draft_vocab_size) if counts.is_file() else None
    if len(found) > 1:
        raise UserError(
            f"{folder} has draft vocabularies of the sizes {sorted(found)}. Choose with --draft-vocab-size."
        )
    return next(iter(found.values()), None)


def read_draft_ids(d2t_path: Path | None, t2d_path: Path | None, vocab_size: int) -> DraftIds:
    """Each file is a NumPy array, or a PyTorch file with the map or, as SpecForge writes, a dict of both."""
    d2t = None if d2t_path is None else _read_map(Path(d2t_path), "d2t")
    t2d = None if t2d_path is None else _read_map(Path(t2d_path), "t2d")
    source = " and ".join(dict.fromkeys(str(path) for path in (d2t_path, t2d_path) if path))
    return draft_ids_from_maps(d2t, t2d, vocab_size, source)


def maps_of(draft_ids: DraftIds, vocab_size: int) -> tuple[DraftIds, Bool[np.ndarray, "vocab"]]:
    """The maps that engines load: `d2t`, each draft id's offset to its target id, and the mask `t2d`."""
    t2d = np.zeros(vocab_size, bool)
    t2d[draft_ids] = True
    return np.asarray(draft_ids, np.int64) - np.arange(len(draft_ids)), t2d


def draft_ids_from_maps(
    d2t: np.ndarray | None, t2d: np.ndarray | None, vocab_size: int, source: str
) -> DraftIds:
    """The inverse of `maps_of`, from either map or both. With neither, it is the whole vocabulary."""
    masked = None if t2d is None else _masked_ids(np.asarray(t2d), vocab_size, source)
    if d2t is None:
        return np.arange(vocab_size) if masked is None else masked
    d2t = np.asarray(d2t)
    if d2t.ndim != 1 or d2t.size == 0 or d2t.dtype.kind not in "iu":
        raise UserError(f"{source}: d2t must be a list of integers, and is {d2t.dtype} {list(d2t.shape)}.")
    ids = d2t.astype(np.int64) + np.arange(len(d2t))
    if ids.min() < 0 or ids.max() >= vocab_size or (np.diff(ids) <= 0).any():
        raise UserError(
            f"{source}: d2t must hold offsets, so that i + d2t[i] ascends within the target's {vocab_size:,} "
            f"ids, and those run from {ids.min():,} to {ids.max():,}. Give the maps made for this target."
        )
    if masked is not None and not np.array_equal(ids, masked):
        raise UserError(
            f"{source}: d2t and t2d name different tokens. Give two maps that were made together."
        )
    return ids


def _kept_count(samples: Dataset, chosen: np.ndarray, vocab_size: int) -> Int[np.ndarray, "vocab"]:
    name = f"{samples.fingerprint} {vocab_size} {hashlib.sha256(chosen.data).hexdigest()}"
    kept = DiskCache("vocabularies", name, name, "the count of the tokens")
    if (tables := kept.read()) is None:
        tables = {"counts": _count_from_total(samples, samples.token_counts(), chosen, vocab_size)}
        kept.write(tables)
    return tables["counts"]


def _count_from_total(
    samples: Dataset, total: np.ndarray, chosen: np.ndarray, vocab_size: int
) -> Int[np.ndarray, "vocab"]:
    """Reads only the samples that are left out, if they are fewer. `_count` names a stray id."""
    times = np.bincount(chosen, minlength=len(samples))
    others = np.flatnonzero(times == 0)
    if 0 < len(total) <= vocab_size and len(others) < len(chosen) and times.max() == 1:
        counts, read = _count(samples, others, vocab_size)
        if read == len(others):
            return np.pad(total, (0, vocab_size - len(total))) - counts
    return _count(samples, chosen, vocab_size)[0]


def _count(samples: Dataset, numbers: np.ndarray, vocab_size: int) -> tuple[Int[np.ndarray, "vocab"], int]:
    """The counts, and how many of the samples could be read."""
    counts, read = np.zeros(vocab_size, np.int64), 0
    readable = samples.samples(numbers.tolist())
    # A dump's sample would keep its file in memory.
    found = ((n, Sample(np.array(s.token_ids), np.array(s.loss_mask))) for n, s in readable)
    while batch := list(itertools.islice(found, _SAMPLES_AT_ONCE)):
        token_ids = np.concatenate([sample.token_ids for _, sample in batch], dtype=np.int64)
        if stray_id(token_ids, vocab_size) is not None:
            for number, sample in batch:
                require_known_ids(sample.token_ids, vocab_size, partial(samples.place, number))
        np.add.at(counts, token_ids[np.concatenate([sample.loss_mask for _, sample in batch])], 1)
        read += len(batch)
    return counts, read


def _masked_ids(t2d: np.ndarray, vocab_size: int, source: str) -> DraftIds:
    if t2d.shape != (vocab_size,) or not np.isin(t2d, (0, 1)).all() or not t2d.any():
        raise UserError(
            f"{source}: t2d must be a mask that marks some of the target's {vocab_size:,} ids, and is "
            f"{t2d.dtype} {list(t2d.shape)}. Give the maps made for this target."
        )
    return np.flatnonzero(t2d)


def _read_map(path: Path, name: str) -> np.ndarray:
    magic = bytes(read_bytes(path, 0, 6))
    if magic == b"\x93NUMPY":
        try:
            # Mapping checks the header's shape against the file before anything is allocated.
            return np.array(np.load(path, mmap_mode="r"))
        except (ValueError, EOFError, OverflowError, SyntaxError, TypeError, tokenize.TokenError) as error:
            raise DamagedFile(path, "it is cut short, or is not an array of numbers") from error
    content = torch_files.load(path) if magic.startswith((b"PK", b"\x1f\x8b", b"\x80")) else None
    values = content.get(name) if isinstance(content, dict) else content
    if not isinstance(values, np.ndarray):
        raise UserError(f"{path} holds no {name} map. Give a file from numpy.save or torch.save that does.")
    return values


def _map_files(folder: Path, draft_vocab_size: int | None) -> list[tuple[Path, Path]]:
    patterns = (f"d2t-{draft_vocab_size or '*'}.npy", "d2t.npy", "d2t.pt", "vocab_mapping.pt")
    folders = (folder, folder / "vocab_mapping")
    paths = [path for pattern in patterns for each in folders for path in sorted(each.glob(pattern))]
    return [(path, path.with_name(path.name.replace("d2t", "t2d"))) for path in paths]


def _read_counts(path: Path, vocab_size: int) -> Int[np.ndarray, "vocab"]:
    table = torch_files.load(path)
    if not isinstance(table, dict) or not all(
        type(token) is type(count) is int and 0 <= token < vocab_size and 0 <= count < 2**63
        for token, count in table.items()
    ):
        raise UserError(
            f"{path} must map token ids below {vocab_size:,} to counts. Give the --target that the dump was "
            "made for, or move the file away to have the tokens counted again."
        )
    counts = np.zeros(vocab_size, np.int64)
    counts[list(table)] = list(table.values())
    return counts
