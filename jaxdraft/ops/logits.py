"""The product that makes logits."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float


@jax.custom_vjp
def project(hidden: Float[Array, "*tokens hidden"], kernel: Float[Array, "hidden vocab"]) -> Array:
    """Float32 logits, since bfloat16 cannot tell nearly equal ones apart.

    Left to autodiff, their float32 gradient would drag both backward products into float32 as well.
    """
    return jnp.dot(hidden, kernel, preferred_element_type=jnp.float32)


def _backward(saved: tuple[Array, Array], d_logits: Array) -> tuple[Array, Array]:
    hidden, kernel = saved
    d_logits = d_logits.astype(kernel.dtype)
    return jnp.einsum("...v,hv->...h", d_logits, kernel), jnp.einsum("...h,...v->hv", hidden, d_logits)


project.defvjp(lambda hidden, kernel: (project(hidden, kernel), (hidden, kernel)), _backward)
