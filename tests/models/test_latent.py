import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import load_file

from jaxdraft.models.architecture import LayerConfig
from jaxdraft.models.layers import LatentAttention, weights_of, with_weights
from tests.support.paths import DATA

CONFIGS = json.loads((DATA / "latent" / "configs.json").read_text())
STORED = load_file(DATA / "latent" / "attention.safetensors")


def causal_attention(attention, inputs):
    projected = [layer(inputs) for layer in attention.projections]
    queries, (keys, values) = attention.heads(projected, jnp.arange(len(inputs)))
    scores = jnp.where(np.tri(len(inputs), dtype=bool), jnp.einsum("qhd,khd->hqk", queries, keys), -jnp.inf)
    return attention.o_proj(
        jnp.einsum("hqk,khd->qhd", jax.nn.softmax(scores), values).reshape(len(inputs), -1)
    )


@pytest.mark.parametrize("case", CONFIGS)
def test_output_and_gradient_equal_transformers(case):
    config = LayerConfig.from_dict(CONFIGS[case], case)
    abstract = jax.eval_shape(lambda: LatentAttention(config, config.hidden_size, nnx.Rngs(0)))
    weights = {name: STORED[f"{case}.{name.partition('.')[0]}.weight"].T for name in weights_of(abstract)}

    def loss(inputs):
        outputs = causal_attention(with_weights(abstract, weights), inputs)
        return jnp.square(outputs).sum(), outputs

    gradient, outputs = jax.jit(jax.grad(loss, has_aux=True))(STORED[f"{case}.inputs"])

    for name, ours in {"outputs": outputs, "gradient": gradient}.items():
        expected = STORED[f"{case}.{name}"]
        np.testing.assert_allclose(ours, expected, atol=1e-5 * np.abs(expected).max())
