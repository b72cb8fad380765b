"""The one product through which every layer multiplies by its weight matrix.

A weight is a plain array, or its FP8 form, or either with a gradient accumulator: a float32 sum to which the
backward pass adds the weight's gradient in place. Autodiff would round each call's gradient to the weight's
type, write it out and add it in a pass of its own.
"""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

# e4m3 has the finer steps, and e5m2 the range that gradients need.
_VALUES, _GRADIENTS = jnp.float8_e4m3fn, jnp.float8_e5m2


class Scaled(NamedTuple):
    """`codes * scale`, with one scale that is taken from the tensor itself, so there is no state to keep."""

    codes: Array
    scale: Float[Array, ""]

    @classmethod
    def of(cls, values: Array, dtype: DTypeLike) -> "Scaled":
        largest = jnp.maximum(jnp.abs(values).max().astype(jnp.float32), 1e-30)
        # Rounded up to a power of two, the scale is exact in any type, and costs the codes no digit.
        bits = (largest / float(jnp.finfo(dtype).max)).view(jnp.uint32)
        scale = ((bits + 0x007FFFFF) & 0x7F800000).view(jnp.float32)
        return cls((values.astype(jnp.float32) * (1 / scale)).astype(dtype), scale)


class Fp8Weight(NamedTuple):
    """A GPU sums FP8 along an operand's last axis only, so each direction has its own copy."""

    forward: Scaled  # [outputs, inputs]
    backward: Scaled  # [inputs, outputs]

    @classmethod
    def of(cls, weight: Float[Array, "inputs outputs"]) -> "Fp8Weight":
        codes, scale = Scaled.of(weight, _VALUES)
        return cls(Scaled(codes.T, scale), Scaled(codes, scale))


Operand = Array | Fp8Weight


@dataclass
class Accumulating:
    """Lives within one `jax.vjp`. The gradient that enters by the last `accumulator` leaves by the first,
    with that of every use added. On the way forward only an accumulator's shape matters."""

    operand: Operand
    accumulator: Float[Array, "inputs outputs"]


Weight = Operand | Accumulating


def product(
    inputs: Float[Array, "*tokens inputs"], weight: Weight, dtype: DTypeLike | None = None
) -> Float[Array, "*tokens outputs"]:
    """Sums in float32, and gives `dtype` or else the inputs' type. Operands are rounded to the weight's."""
    flat, dtype = inputs.reshape(-1, inputs.shape[-1]), jnp.dtype(dtype or inputs.dtype)
    if isinstance(weight, Accumulating):
        outputs, weight.accumulator = _multiply(dtype, flat, weight.operand, weight.accumulator)
    else:
        outputs, _ = _multiply(dtype, flat, weight, None)
    return outputs.reshape(*inputs.shape[:-1], -1)


def look_up(table: Array | Accumulating, rows: Int[Array, "tokens"]) -> Float[Array, "tokens outputs"]:
    """The product of one-hot inputs and a table."""
    if not isinstance(table, Accumulating):
        return table[rows]
    found, table.accumulator = _look_up(table.operand, rows, table.accumulator)
    return found


def precision(dtype: DTypeLike) -> lax.Precision | None:
    """Unless told otherwise, a GPU multiplies float32 as TF32, which has ten bits."""
    return lax.Precision.HIGHEST if dtype == jnp.float32 else None


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _multiply(
    dtype: DTypeLike, inputs: Array, weight: Operand, accumulator: Array | None
) -> tuple[Array, Any]:
    if isinstance(weight, Fp8Weight):
        return dot(Scaled.of(inputs, _VALUES), 1, weight.forward, 1, dtype), accumulator
    return dot(inputs.astype(weight.dtype), 1, weight, 0, dtype), accumulator


def _multiply_forward(dtype: DTypeLike, *primals: Any) -> tuple[tuple[Array, Any], Any]:
    inputs, weight, accumulator = jax.tree.map(lambda primal: primal.value, primals)
    kept = Scaled.of(inputs, _VALUES) if isinstance(weight, Fp8Weight) else inputs.astype(weight.dtype)
    return _multiply(dtype, inputs, weight, accumulator), (kept, weight, jnp.zeros((), inputs.dtype))


def _multiply_backward(_: DTypeLike, saved: Any, gradients: tuple[Any, Any]) -> tuple[Any, Any, Any]:
    (inputs, weight, like), (d_outputs, accumulator) = saved, gradients
    if isinstance(d_outputs, SymbolicZero):
        return None, None, accumulator
    # Left in float32, the logits' gradient would drag both products into float32 as well.
    fp8 = isinstance(weight, Fp8Weight)
    d_outputs = Scaled.of(d_outputs.astype(like.dtype), _GRADIENTS) if fp8 else d_outputs.astype(weight.dtype)
    d_inputs = dot(d_outputs, 1, weight.backward if fp8 else weight, 1, like.dtype)
    if accumulator is None:
        return d_inputs, None if fp8 else dot(inputs, 0, d_outputs, 0, weight.dtype), None
    # XLA adds in place only to a sum that it cannot see is another product's result.
    return d_inputs, None, lax.optimization_barrier(accumulator + dot(inputs, 0, d_outputs, 0, jnp.float32))


_multiply.defvjp(_multiply_forward, _multiply_backward, symbolic_zeros=True)


def dot(left: Any, left_axis: int, right: Any, right_axis: int, dtype: DTypeLike) -> Array:
    """Of two matrices, or two `Scaled` ones, over these axes."""
    axes = ((left_axis,), (right_axis,)), ((), ())
    if isinstance(left, Scaled):
        # XLA makes one FP8 product of this pattern, scales included.
        left, right = (part.codes.astype(dtype) * part.scale.astype(dtype) for part in (left, right))
        return lax.dot_general(left, right, axes)
    return lax.dot_general(left, right, axes, precision(left.dtype), dtype)


@jax.custom_vjp
def _look_up(table: Array, rows: Array, accumulator: Array) -> tuple[Array, Array]:
    return table[rows], accumulator


def _look_up_forward(*primals: CustomVJPPrimal) -> tuple[tuple[Array, Array], Array]:
    table, rows, accumulator = (primal.value for primal in primals)
    return (table[rows], accumulator), rows


def _look_up_backward(rows: Array, gradients: tuple[Any, Array]) -> tuple[None, None, Array]:
    d_found, accumulator = gradients
    if isinstance(d_found, SymbolicZero):
        return None, None, accumulator
    return None, None, accumulator.at[rows].add(d_found.astype(accumulator.dtype))


_look_up.defvjp(_look_up_forward, _look_up_backward, symbolic_zeros=True)


def in_matmul_dtype(operands: dict[str, Any], name: str) -> dict[str, Any]:
    """Converts the matrices, as `--matmul-dtype` asks."""
    if name == "auto":
        return operands
    convert = Fp8Weight.of if name == "fp8" else lambda weight: weight.astype(name)
    return jax.tree.map(lambda array: convert(array) if array.ndim == 2 else array, operands)
