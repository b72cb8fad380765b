"""The layer that a block's slots pass through, and the convolutions that DFlash2 adds to it."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from jaxdraft.models.architecture import LayerConfig
from jaxdraft.models.layers import Attend, DecoderLayer, Linear

Slots = Float[Array, "anchors slots hidden"]
Sublayer = Callable[[Slots], Slots]


class Convolutions(nnx.Module):
    """One before a sublayer and one after it, which start as the identity. Each mixes a slot with those just
    before it, channel by channel. A slot's input moves its kernels, a group of channels at a time."""

    def __init__(self, hidden_size: int, taps: int, group_size: int, rngs: nnx.Rngs) -> None:
        self.taps, self.group_size = taps, group_size
        self.base_kernel = nnx.Param(jnp.zeros((2, taps, hidden_size)).at[:, 0].set(1))
        moves = 2 * taps * hidden_size // group_size
        zeros = nnx.initializers.zeros
        self.kernel_projection = Linear(hidden_size, moves, use_bias=False, kernel_init=zeros, rngs=rngs)

    def __call__(self, sublayer: Sublayer, inputs: Slots) -> Slots:
        anchors, slots, _ = inputs.shape
        # In bfloat16, a kernel near 1 would lose a small move.
        base = self.base_kernel[...].astype(jnp.float32).reshape(2, self.taps, -1, self.group_size)
        moves = self.kernel_projection(inputs).reshape(anchors, slots, 2, self.taps, -1, 1)

        def convolve(side: int, values: Slots) -> Slots:
            grouped, total = values.reshape(anchors, slots, -1, self.group_size), jnp.zeros(())
            for tap in range(self.taps):
                earlier = jnp.pad(grouped, ((0, 0), (tap, 0), (0, 0), (0, 0)))[:, :slots]
                total += (base[side, tap] + moves[:, :, side, tap]) * earlier
            return total.reshape(values.shape).astype(values.dtype)

        return convolve(1, sublayer(convolve(0, inputs)))


class NoConvolutions(nnx.Module):
    def __call__(self, sublayer: Sublayer, inputs: Slots) -> Slots:
        return sublayer(inputs)


class BlockLayer(DecoderLayer):
    def __init__(
        self, config: LayerConfig, convolutions: Callable[[], Convolutions | NoConvolutions], rngs: nnx.Rngs
    ) -> None:
        super().__init__(config, rngs)
        self.attention_conv, self.mlp_conv = convolutions(), convolutions()

    def __call__(
        self,
        hidden: Slots,
        positions: Int[Array, "anchors slots"],
        attend: Attend,
        distinct: int | None = None,
    ) -> Slots:
        """If the attention's inputs repeat after the first `distinct` slots, only those are projected."""

        def attention(inputs: Slots) -> Slots:
            with jax.named_scope("projections"):
                different = inputs[:, :distinct]
                repeats = (0, 0), (0, inputs.shape[1] - different.shape[1]), (0, 0)
                projected = [jnp.pad(each(different), repeats, "edge") for each in self.self_attn.projections]
            with jax.named_scope("attention"):
                attended = attend(*self.self_attn.heads(projected, positions))
            with jax.named_scope("projections"):
                return self.self_attn.o_proj(attended.reshape(*positions.shape, -1))

        hidden += self.attention_conv(attention, self.input_layernorm(hidden))
        with jax.named_scope("mlp"):
            return hidden + self.mlp_conv(self.mlp, self.post_attention_layernorm(hidden))
