import numpy as np
import pytest
from safetensors.numpy import load_file

from jaxdraft.errors import DamagedFile, UserError
from jaxdraft.storage.tensor_files import open_checked, write_checked
from jaxdraft.storage.writer import StoreWriter
from tests.support.features_kit import flip, make_examples, make_info, opened, read_all, stored


def everything(folder):
    store = opened(folder)
    arrays = [store.index.lengths, store.index.spans, store.token_counts()]
    arrays += [array for example in read_all(store) for array in vars(example).values()]
    return store.info, [array.tobytes() for array in arrays]


@pytest.mark.parametrize("storage", ["bfloat16", "int4"])
@pytest.mark.parametrize("name", ["shard-000000.safetensors", "index.safetensors", "manifest.json"])
def test_a_flipped_bit_gives_the_right_features_or_names_its_file(tmp_path, storage, name):
    stored(tmp_path, make_examples([9, 1, 30, 40], hidden=96), storage)
    right, path, random = everything(tmp_path), tmp_path / name, np.random.default_rng(0)
    size, named = 8 * path.stat().st_size, 0
    # The header and tables lie at the start, and the ids, mask and checksums near the end.
    ends = random.integers(-min(size, 1000), min(size, 12_000), 80) % size
    for bit in [*ends, *random.integers(size, size=40)]:
        flip(path, bit)
        try:
            assert everything(tmp_path) == right and name == "manifest.json"
        except UserError as error:
            assert str(error).startswith(f"{path} cannot be read") and "jaxdraft extract" in str(error)
            named += 1
        flip(path, bit)
    assert named > 110 and everything(tmp_path) == right


def test_checksums_are_as_documented(tmp_path):
    values = np.random.default_rng(0).integers(2**64, size=2048 + 5, dtype=np.uint64)
    seal = write_checked(tmp_path / "file", {"values": [values[:7], values[7:]]}, {})
    blocks = values[:2048].tolist(), values[2048:].tolist()
    sums = [sum((2 * i + 1) * word for i, word in enumerate(block)) for block in blocks]
    expected = [(total + seal * 2**32 + number) % 2**64 for number, total in enumerate(sums, 1)]
    assert load_file(tmp_path / "file")["checksums"].view("<u8").ravel().tolist() == expected


@pytest.mark.parametrize("damage", ["zeros to the end", "blocks swapped", "words swapped"])
def test_damage_that_a_plain_sum_would_miss_is_found_in_the_rows_that_it_touches(tmp_path, damage):
    rows = np.random.default_rng(0).integers(2**63, size=(4, 2048))
    write_checked(path := tmp_path / "file", {"rows": [rows]}, {})
    tensor = open_checked(path).tensors["rows"]
    words = np.memmap(path, np.int64, "r+", offset=tensor.offset)
    if damage == "zeros to the end":
        words[2 * 2048 : 4 * 2048] = words[-2:] = 0
    elif damage == "blocks swapped":
        words[2 * 2048 : 4 * 2048], words[-2:] = rows[[3, 2]].ravel(), words[[-1, -2]]
    else:
        words[[5000, 5001]] = words[[5001, 5000]]
    words.flush()
    np.testing.assert_array_equal(tensor[:2], rows[:2])
    with pytest.raises(DamagedFile, match="changed"):
        tensor[2:3]


def test_a_sound_shard_with_a_later_tensor_is_neither_misread_nor_replaced(tmp_path):
    examples = make_examples([5])
    stored(tmp_path, examples)
    file = open_checked(path := tmp_path / "shard-000000.safetensors")
    tensors = {name: [tensor[:]] for name, tensor in file.tensors.items()}
    write_checked(path, tensors | {"later": [np.zeros(1)]}, file.notes)
    with pytest.raises(UserError, match="Upgrade"), StoreWriter(tmp_path, make_info(), "float32") as writer:
        writer.add(examples[0])
    assert "later" in open_checked(path).tensors
