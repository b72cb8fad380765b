import gzip
import pickle
import zipfile
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxdraft.errors import UserError
from jaxdraft.storage import torch_files
from jaxdraft.storage.torch_files import describe, load
from tests.support.features_kit import archive, opcodes, tensor_opcodes
from tests.support.paths import DATA

TORCH = DATA / "torch"
GRID = np.arange(24, dtype=np.float32).reshape(4, 6)
VIEWS = (TORCH / "views.pt").read_bytes()
with zipfile.ZipFile(TORCH / "views.pt") as _file:
    MEMBERS = {name.partition("/")[2]: _file.read(name) for name in _file.namelist()}
SPELLINGS = {
    "plain": VIEWS,
    "protocol 4": (TORCH / "views-protocol-4.pt").read_bytes(),
    "gzipped": gzip.compress(VIEWS),
    "deflated": archive(b"", MEMBERS, zipfile.ZIP_DEFLATED),
    "zipped again and gzipped": gzip.compress(archive(b"", MEMBERS)),
}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("torch") / "file.pt"


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_views_of_a_shared_storage(path, spelling):
    path.write_bytes(SPELLINGS[spelling])
    found = load(path)
    assert found.pop("plain") == [1, -(2**40), 2.5, "é", None, True, (1, 2, 3, 4), {7: 8}, (4, 6)]
    expected = [GRID, GRID, GRID.T, GRID[1:4:2, 2:5], np.tile(GRID[1], (3, 1)), GRID[2, 3], GRID[:0], GRID[3]]
    for array, wanted in zip(found.values(), expected, strict=True):
        np.testing.assert_array_equal(array, wanted, strict=True)
    np.testing.assert_array_equal(describe(path)["transposed"][2:5], GRID.T[2:5])


def test_every_dtype():
    found = load(TORCH / "dtypes.pt")
    assert len(found) == 12
    for name, array in found.items():
        assert array.dtype.name == name
        assert array.tolist() == ([0, 1, 1, 1] if name == "bool" else [0, 1, 2, 3])


def test_a_state_dict():
    ((name, weight),) = load(TORCH / "state-dict.bin").items()
    assert (name, weight.tolist()) == ("0.weight", GRID.tolist())


def test_the_start_of_a_gzipped_file_is_read_without_the_rest(path, monkeypatch):
    content = (DATA / "parity/dumps/specforge-0.2/rows_0-2000/data_4.ckpt").read_bytes()
    monkeypatch.setattr(torch_files, "_GZIP_HEAD_BYTES", 4000)
    path.write_bytes(gzip.compress(content)[:-15_000])
    fields = describe(path)
    assert len(fields["input_ids"].read()) == len(fields["loss_mask"].read()) == 70
    with pytest.raises(UserError, match="cut short"):
        fields["aux_hidden_state"].read()


def test_a_call_in_the_pickle_is_named_and_not_made(path):
    marker = path.with_name("made")
    path.write_bytes(archive(b"cos\nmkdir\n" + opcodes((str(marker),)) + b"R"))
    with pytest.raises(UserError, match=r"asks for 'os\.mkdir'"):
        load(path)
    assert not marker.exists()


def floats(*view, claimed=24):
    return archive(tensor_opcodes("0", "Float", claimed, *view), {"data/0": GRID.tobytes()})


REFUSED = {
    "a module": (lambda: (TORCH / "module.pt").read_bytes(), "torch.nn.modules"),
    "the old format": (lambda: (TORCH / "legacy.pt").read_bytes(), "before 1.6"),
    "nothing": (lambda: b"", "empty"),
    "an LFS pointer": (lambda: b"version https://git-lfs", "not a PyTorch file"),
    "half a file": (lambda: VIEWS[:1000], "cut short"),
    "a bare name": (lambda: archive(b"cbuiltins\neval\n"), "builtins.eval"),
    "an instance": (lambda: archive(b"(ios\ngetcwd\n"), "INST"),
    "attributes on a name": (lambda: archive(b"ctorch\nSize\n}b"), "well-formed"),
    "deep lists": (lambda: archive(b"]" * 10_000 + b"a" * 9_999), "nest more than 32"),
    "a cycle": (lambda: archive(b"]q\0h\0a"), "nest more than 32"),
    "a deep key": (lambda: archive(b"})" + b"\x85" * 100_000 + b"Ns"), "well-formed"),
    "a huge string": (lambda: archive(b"\x8e" + (2**60).to_bytes(8, "little")), "well-formed"),
    "a huge pickle": (lambda: archive(b"N" * 4_000_001), "larger than 4 MB"),
    "a view past its storage": (lambda: floats(1, (24,), (1,)), "past the end"),
    "a storage past its member": (lambda: floats(0, (30,), (1,), claimed=30), "cut short"),
    "a negative stride": (lambda: floats(3, (9,), (-1,)), "well-formed"),
    "an endless view": (lambda: floats(0, (2**40,), (0,)), "unpacks to more than 64 MB"),
    "a gzip bomb": (lambda: gzip.compress(VIEWS[:4] + bytes(10**6)) * 2000, "unpacks to more than"),
    "big-endian": (lambda: archive(b"", MEMBERS | {"byteorder": b"big"}), "big-endian"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_refusals_name_the_file_and_the_reason(path, case):
    content, reason = REFUSED[case]
    path.write_bytes(content())
    with pytest.raises(UserError, match=f"file.pt cannot be read: .*{reason}"):
        load(path)


def test_a_zip_bomb_is_refused_by_its_declared_size(path, monkeypatch):
    monkeypatch.setattr(torch_files, "_ALWAYS_UNPACKED", 10**5)
    path.write_bytes(archive(b"", MEMBERS | {"data/0": bytes(10**6)}, zipfile.ZIP_DEFLATED))
    with pytest.raises(UserError, match="unpacks to more than"):
        load(path)


def test_sharing_and_a_sparse_memo_cost_nothing(path):
    doubled = [0]
    for _ in range(30):
        doubled = [doubled, doubled]
    path.write_bytes(archive(opcodes(doubled) + b"r\xff\xff\xff\xff"))
    left, right = load(path)
    assert left is right


def is_plain(value):
    if isinstance(value, (dict, list, tuple)):
        return all(map(is_plain, value.values() if isinstance(value, dict) else value))
    return value is None or isinstance(value, (np.ndarray, str, bytes, int, float))


@st.composite
def mutated(draw, originals):
    content = bytearray(draw(st.sampled_from(originals)))
    for _ in range(draw(st.integers(1, 3))):
        start, new = draw(st.integers(0, len(content))), draw(st.binary(max_size=3))
        content[start : start + draw(st.sampled_from([len(new), len(new), 0, 9]))] = new
    return bytes(content)


def test_a_mutated_file_gives_plain_values_or_a_user_error(path):
    """Many changes fall on a tensor's bytes or on padding, so both outcomes must be common."""
    outcomes = Counter()

    @settings(max_examples=500, derandomize=True, database=None)
    @given(
        mutated(list(SPELLINGS.values()))
        | mutated([MEMBERS["data.pkl"]]).map(lambda data: archive(b"", MEMBERS | {"data.pkl": data}))
    )
    def try_loading(content):
        path.write_bytes(content)
        try:
            assert is_plain(load(path))
        except UserError:
            assert content not in SPELLINGS.values()
            outcomes["refused"] += 1
        else:
            outcomes["loaded"] += 1

    try_loading()
    assert outcomes["loaded"] > 25 and outcomes["refused"] > 25, outcomes


LEAVES = st.none() | st.booleans() | st.integers(-(2**63), 2**63) | st.floats(allow_nan=False) | st.text()


@given(
    st.recursive(LEAVES, lambda items: st.lists(items) | st.tuples(items) | st.dictionaries(LEAVES, items)),
    st.integers(2, 5),
)
def test_plain_containers_load_as_python_loads_them(path, value, protocol):
    path.write_bytes(archive(b"", {"data.pkl": pickle.dumps(value, protocol)}))
    assert load(path) == value
