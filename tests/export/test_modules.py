"""Exporting from a researcher's own loop."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxdraft
from jaxdraft.models.layers import weights_of
from tests.support.heads import TARGET
from tests.support.paths import PARITY


@pytest.fixture
def module():
    return jaxdraft.load_drafter(PARITY / "eagle3", TARGET.name)


@pytest.mark.parametrize("case", ["eagle3", "blocks/dspark"])
def test_a_module_is_exported_with_the_weights_that_it_has_now(case, tmp_path):
    module = jaxdraft.load_drafter(PARITY / case, TARGET.name)
    before = module.fc.kernel[...]
    graph, state = nnx.split(module)
    module = jax.jit(lambda each: each)(nnx.merge(graph, state))
    optimizer = nnx.Optimizer(module, optax.sgd(0.25), wrt=nnx.Param)
    optimizer.update(module, nnx.grad(lambda each: (each.fc.kernel[...] ** 2).sum())(module))

    out = jaxdraft.export_drafter(module, save_path=tmp_path, export_dtype="float32", license="mit")

    again = jaxdraft.load_drafter(out)
    np.testing.assert_array_equal(again.fc.kernel[...], before / 2)
    np.testing.assert_equal(*jax.device_get([weights_of(again), weights_of(module)]))
    card = (out / "README.md").read_text()
    assert f"Began as ./{case.split('/')[-1]}" in card and "Not measured" in card and "sglang" in card


def test_a_changed_embedding_is_not_handed_to_sglang(module, tmp_path):
    module.embed_tokens.embedding[...] *= 2
    jaxdraft.export_drafter(checkpoint=module, save_path=tmp_path)
    assert "sglang.launch_server" not in (tmp_path / "README.md").read_text()


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("adapter", nnx.Param(jnp.ones(3)), "module's adapter would not fit"),
        ("fc", nnx.Linear(3, 4, use_bias=False, rngs=nnx.Rngs(0)), "module's fc.kernel would not fit"),
        ("draft_ids", nnx.Variable(jnp.arange(96)[::-1]), "ascending"),
        ("draft_ids", nnx.Variable(jnp.arange(96) + 65), "ids of the target's tokens"),
        ("draft_ids", nnx.Variable(jnp.arange(96.0)), "ids of the target's tokens"),
        ("source", None, "Only a module from load_drafter"),
    ],
)
def test_what_no_engine_would_load_is_refused(module, tmp_path, name, value, message):
    setattr(module, name, value)
    with pytest.raises(jaxdraft.UserError, match=message):
        jaxdraft.export_drafter(module, save_path=tmp_path / "out")
    assert not (tmp_path / "out").exists()
