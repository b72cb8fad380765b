"""The decoder layer that targets and drafters share, and a model's weights as a flat dictionary.

Attribute names are Hugging Face's. Arrays may have any leading axes. The caller's `attend` supplies the keys.
"""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from jaxdraft.models.architecture import LayerConfig
from jaxdraft.ops.attention import KeyValues
from jaxdraft.ops.products import product
from jaxdraft.ops.rope import rotate

Module = TypeVar("Module", bound=nnx.Module)

# By dotted path, such as "layers.0.mlp.up_proj.kernel". Kernels are [in, out]; a norm's gain is its "scale".
Weights = dict[str, Array]

# From scaled queries [*tokens, heads, size] and these tokens' own keys and values to the attention's output.
Attend = Callable[[Array, KeyValues], Array]

_INITIALIZER = nnx.initializers.variance_scaling(1 / 3, "fan_in", "uniform")


class Linear(nnx.Linear):
    """Its kernel may be anything that `product` takes."""

    def __call__(self, inputs: Array) -> Array:  # type: ignore[override]
        return self.add_bias(product(inputs, self.kernel.get_value()))

    def add_bias(self, outputs: Array) -> Array:
        return outputs if self.bias is None else outputs + self.bias[...]


def linear(inputs: int, outputs: int, rngs: nnx.Rngs, bias: bool = False) -> Linear:
    return Linear(inputs, outputs, use_bias=bias, kernel_init=_INITIALIZER, rngs=rngs)


def rms_norm(size: int, config: LayerConfig, rngs: nnx.Rngs) -> nnx.RMSNorm:
    return nnx.RMSNorm(size, epsilon=config.rms_norm_eps, rngs=rngs)


def weights_of(module: nnx.Module) -> Weights:
    return {_name(path): array for path, array in jax.tree.leaves_with_path(module)}


def with_weights(module: Module, weights: Weights) -> Module:
    """A copy of a module, which may be an abstract one, that holds these weights."""
    return jax.tree.map_with_path(lambda path, _: weights[_name(path)], module)


def torch_name(name: str) -> str:
    """PyTorch calls a kernel, a gain and an embedding all `weight`."""
    return name if name.endswith(".bias") else name.rpartition(".")[0] + ".weight"


def _name(path: jax.tree_util.KeyPath) -> str:
    return jax.tree_util.keystr(path[:-1], simple=True, separator=".")


class LatentAttention(nnx.Module):
    """DeepSeek's MLA. The latent becomes a key and a value for each head, so the usual kernels serve it."""

    def __init__(self, config: LayerConfig, input_size: int, rngs: nnx.Rngs) -> None:
        assert config.latent is not None
        self.config = config
        self.sizes = sizes = config.latent
        heads, key_size = config.key_shape
        if sizes.q_lora_rank:
            self.q_a_proj = linear(input_size, sizes.q_lora_rank, rngs)
            self.q_a_layernorm = rms_norm(sizes.q_lora_rank, config, rngs)
            self.q_b_proj = linear(sizes.q_lora_rank, heads * key_size, rngs)
        else:
            self.q_proj = linear(input_size, heads * key_size, rngs)
        self.kv_a_proj_with_mqa = linear(input_size, sizes.kv_lora_rank + sizes.qk_rope_head_dim, rngs)
        self.kv_a_layernorm = rms_norm(sizes.kv_lora_rank, config, rngs)
        self.kv_b_proj = linear(sizes.kv_lora_rank, heads * (sizes.qk_nope_head_dim + sizes.v_head_dim), rngs)
        self.o_proj = linear(heads * sizes.v_head_dim, config.hidden_size, rngs)

    @property
    def projections(self) -> tuple[Linear, ...]:
        """The layers that read the input."""
        return self.q_a_proj if self.sizes.q_lora_rank else self.q_proj, self.kv_a_proj_with_mqa

    def heads(self, projected: list[Array], positions: Int[Array, "*tokens"]) -> tuple[Array, KeyValues]:
        (heads, key_size), rope = self.config.key_shape, self.config.rope
        plain_size, by_head = self.sizes.qk_nope_head_dim, (*positions.shape, heads, -1)

        def join(plain: Array, rotary: Array) -> Array:
            # The weights interleave the rotary pairs. Reordering queries and keys alike keeps their products.
            rotated = rotate(jnp.concatenate([rotary[..., 0::2], rotary[..., 1::2]], -1), positions, rope)
            return jnp.concatenate([plain, jnp.broadcast_to(rotated, (*by_head[:-1], rotary.shape[-1]))], -1)

        queries, compressed = projected
        if self.sizes.q_lora_rank:
            queries = self.q_b_proj(self.q_a_layernorm(queries))
        queries = join(*jnp.split(queries.reshape(by_head), [plain_size], -1))
        latent, shared_key = jnp.split(compressed, [self.sizes.kv_lora_rank], -1)
        keys, values = jnp.split(
            self.kv_b_proj(self.kv_a_layernorm(latent)).reshape(by_head), [plain_size], -1
        )
        scale = key_size**-0.5 * rope.yarn_gain(rope.mscale_all_dim or 0) ** 2
        scaled = (queries.astype(jnp.float32) * scale).astype(queries.dtype)
        return scaled, KeyValues(join(keys, shared_key[..., None, :]), values)


class Attention(nnx.Module):
    """Grouped-query attention, up to the softmax."""

    def __init__(self, config: LayerConfig, input_size: int, rngs: nnx.Rngs) -> None:
        self.config = config
        query_size, key_size = config.num_heads * config.head_dim, config.num_kv_heads * config.head_dim
        self.q_proj = linear(input_size, query_size, rngs, config.qkv_bias)
        self.k_proj = linear(input_size, key_size, rngs, config.qkv_bias)
        self.v_proj = linear(input_size, key_size, rngs, config.qkv_bias)
        self.o_proj = linear(query_size, config.hidden_size, rngs, config.output_bias)
        if config.qk_norm:
            self.q_norm = rms_norm(config.head_dim, config, rngs)
            self.k_norm = rms_norm(config.head_dim, config, rngs)

    @property
    def projections(self) -> tuple[Linear, ...]:
        """The layers that read the input."""
        return self.q_proj, self.k_proj, self.v_proj

    def heads(self, projected: list[Array], positions: Int[Array, "*tokens"]) -> tuple[Array, KeyValues]:
        size, (queries, keys, values) = self.config.head_dim, projected
        queries = queries.reshape(*positions.shape, -1, size)
        queries = self.q_norm(queries) if self.config.qk_norm else queries
        return rotate(queries, positions, self.config.rope, size**-0.5), self._split(keys, values, positions)

    def key_values(
        self, inputs: Float[Array, "*tokens inputs"], positions: Int[Array, "*tokens"]
    ) -> KeyValues:
        """Of tokens that are attended to, and have no query."""
        return self._split(self.k_proj(inputs), self.v_proj(inputs), positions)

    def _split(self, keys: Array, values: Array, positions: Array) -> KeyValues:
        keys, values = (part.reshape(*positions.shape, -1, self.config.head_dim) for part in (keys, values))
        keys = self.k_norm(keys) if self.config.qk_norm else keys
        return KeyValues(rotate(keys, positions, self.config.rope), values)


class MLP(nnx.Module):
    def __init__(self, config: LayerConfig, rngs: nnx.Rngs) -> None:
        self.gate_proj = linear(config.hidden_size, config.intermediate_size, rngs, config.mlp_bias)
        self.up_proj = linear(config.hidden_size, config.intermediate_size, rngs, config.mlp_bias)
        self.down_proj = linear(config.intermediate_size, config.hidden_size, rngs, config.mlp_bias)

    def __call__(self, hidden: Float[Array, "*tokens hidden"]) -> Float[Array, "*tokens hidden"]:
        return self.down_proj(jax.nn.silu(self.gate_proj(hidden)) * self.up_proj(hidden))


class DecoderLayer(nnx.Module):
    def __init__(self, config: LayerConfig, rngs: nnx.Rngs, input_size: int | None = None) -> None:
        input_size = input_size or config.hidden_size
        self.input_layernorm = rms_norm(config.hidden_size, config, rngs)
        self.self_attn = (LatentAttention if config.latent else Attention)(config, input_size, rngs)
        self.post_attention_layernorm = rms_norm(config.hidden_size, config, rngs)
        self.mlp = MLP(config, rngs)

    def __call__(
        self, hidden: Float[Array, "*tokens hidden"], positions: Int[Array, "*tokens"], attend: Attend
    ) -> Float[Array, "*tokens hidden"]:
        normed = self.input_layernorm(hidden)
        return self.finish(hidden, [layer(normed) for layer in self.self_attn.projections], positions, attend)

    def finish(self, residual: Array, projected: list[Array], positions: Array, attend: Attend) -> Array:
        """Everything after the projections that read the layer's input."""
        with jax.named_scope("attention"):
            attended = attend(*self.self_attn.heads(projected, positions))
        with jax.named_scope("projections"):
            hidden = residual + self.self_attn.o_proj(attended.reshape(*positions.shape, -1))
        with jax.named_scope("mlp"):
            return hidden + self.mlp(self.post_attention_layernorm(hidden))
