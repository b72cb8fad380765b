"""Small feature sets for the tests of the store and of dumps, and a `torch.save` that needs no PyTorch."""

import io
import pickle
import zipfile

import numpy as np

from jaxdraft.data.codecs import BFLOAT16
from jaxdraft.data.dataset import Example, FeatureInfo, Skips
from jaxdraft.storage.inputs import open_features
from jaxdraft.storage.writer import StoreWriter
from tests.support.standin import made_up_states

_STORAGES = {"int64": "Long", "bool": "Bool", "float32": "Float", "float16": "Half", "bfloat16": "BFloat16"}


def make_examples(lengths, hidden=8, supervised=0.5, seed=0):
    rng = np.random.default_rng(seed)
    return [
        Example(
            rng.integers(100, size=n),
            rng.random(n) < supervised,
            rng.standard_normal((n, 3, hidden), np.float32),
            rng.standard_normal((n, hidden), np.float32),
        )
        for n in lengths
    ]


def causal_example(token_ids, mask, hidden=8):
    states = made_up_states(token_ids, 4, hidden).astype(np.float32)
    return Example(np.asarray(token_ids), np.asarray(mask, bool), states[:, :3], states[:, 3])


def make_info(hidden=8):
    return FeatureInfo("some/target", (2, 4, 5), 3, hidden, False, BFLOAT16)


def stored(folder, examples, storage="float32"):
    with StoreWriter(folder, make_info(examples[0].last_state.shape[1]), storage) as writer:
        for example in examples:
            writer.add(example)
        writer.finish(examples)
    return opened(folder)


def opened(path, boundaries=None):
    return open_features(path, boundaries, Skips(0))


def read_all(features):
    return list(features.read([(number, 0, n) for number, n in enumerate(features.index.lengths)]))


def assert_same(found, expected, rows=slice(None), atol=0):
    mask = expected.loss_mask[rows]
    np.testing.assert_array_equal(found.token_ids, expected.token_ids[rows])
    np.testing.assert_array_equal(found.loss_mask, mask, strict=True)
    for got, wanted in [
        (found.aux_states, expected.aux_states[rows]),
        (found.last_state[mask], expected.last_state[rows][mask]),
    ]:
        np.testing.assert_allclose(got.astype("f"), wanted.astype("f"), rtol=0, atol=atol, strict=True)


def assert_holds(features, examples, atol=0):
    for found, expected in zip(read_all(features), examples, strict=True):
        assert_same(found, expected, atol=atol)


def flip(path, bit):
    content = bytearray(path.read_bytes())
    content[bit // 8] ^= 1 << int(bit % 8)
    path.write_bytes(content)


def opcodes(value):
    """The opcodes that push a plain value."""
    return pickle.dumps(value, protocol=2)[2:-1]


def tensor_opcodes(key, kind, count, offset, shape, strides):
    storage = b"(" + opcodes("storage") + f"ctorch\n{kind}Storage\n".encode()
    storage += b"".join(map(opcodes, (key, "cpu", count))) + b"tQ"
    rest = b"".join(map(opcodes, (offset, shape, strides, False, {})))
    return b"ctorch._utils\n_rebuild_tensor_v2\n(" + storage + rest + b"tR"


def archive(body, members=None, compression=zipfile.ZIP_STORED):
    """A PyTorch file around the opcodes in `body`."""
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", compression) as file:
        for name, data in {"data.pkl": b"\x80\x02" + body + b".", **(members or {})}.items():
            file.writestr(f"archive/{name}", data)
    return content.getvalue()


def torch_save(path, value):
    members = {}

    def encode(node):
        if isinstance(node, dict):
            return b"}(" + b"".join(opcodes(key) + encode(item) for key, item in node.items()) + b"u"
        if isinstance(node, list):
            return b"](" + b"".join(map(encode, node)) + b"e"
        if not isinstance(node, np.ndarray):
            return opcodes(node)
        key, strides = str(len(members)), tuple(step // node.itemsize for step in node.copy().strides)
        members[f"data/{key}"] = node.tobytes()
        return tensor_opcodes(key, _STORAGES[node.dtype.name], node.size, 0, node.shape, strides)

    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(archive(encode(value), members))
