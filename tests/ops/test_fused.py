import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec

from jaxdraft.devices.gpus import GPUS, absent_devices, compiling_for, shared_memory
from jaxdraft.devices.kernels import HeadShape, plan_kernel
from jaxdraft.ops.attention import KeyValues, Ranges
from jaxdraft.sharding import device_mesh
from tests.support.attention_cases import (
    GROUPED,
    KEYS,
    QUERIES,
    RANGES,
    assert_matches_dense,
    assert_trees_close,
    make_inputs,
    results_and_gradients,
)
from tests.support.gpus import needs_plan_extra

fused = pytest.importorskip("jaxdraft.ops.fused", exc_type=ImportError)
Fused, Tile, Tiles, choose_tiles = fused.Fused, fused.Tile, fused.Tiles, fused.choose_tiles
pytestmark = pytest.mark.filterwarnings("ignore:The Pallas Triton backend is deprecated")

# Three different tiles, and fewer programs than key blocks.
SMALL = Fused(Tiles(Tile(16, 32), Tile(32, 16), Tile(16, 16)), most_context_programs=6, interpret=True)
LLAMA, LATENT = HeadShape(64, 64, 128, 128), HeadShape(64, 64, 192, 128)


@pytest.mark.parametrize("ranges", RANGES)
def test_it_matches_dense(ranges):
    assert_matches_dense(SMALL, GROUPED, ranges)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "dtype", "count", "keys"),
    [
        pytest.param(HeadShape(2, 2, 192, 128), "bfloat16", 256, 384, id="latent-in-whole-blocks"),
        pytest.param(HeadShape(7, 1, 40, 8), "float32", 3, 5, id="odd-sizes-under-one-block"),
    ],
)
def test_it_matches_dense_with_a_cards_tiles(shape, dtype, count, keys):
    assert_matches_dense(plan_kernel("pallas", shape, dtype, None), shape, "segments", dtype, count, keys)


def test_backward_adds_to_the_gradient_and_leaves_unread_blocks_alone():
    queries, context, upstream = make_inputs(GROUPED)
    # Two clusters that fill whole tiles of lanes. No query reads keys 32 to 95, or 128 on.
    first = np.where(np.arange(QUERIES) < 32, 0, 96)
    ranges = Ranges(jnp.asarray(first), jnp.asarray(first + 31))
    attended, expected = results_and_gradients(None, queries, context, upstream, ranges)
    delta = (attended.output * upstream.output).sum(-1) - upstream.log_sum_exp
    read = np.isin(np.arange(KEYS) // 32, [0, 3])[:, None, None]
    # Reading an unread key would spread NaN, and adding 0 to -0.0 would turn it into 0.0.
    poisoned = jax.tree.map(lambda part: np.where(read, part, np.nan), context)
    before = jax.tree.map(lambda part: np.where(read, part, -0.0), context)

    with jax.default_matmul_precision("highest"):
        found = jax.jit(SMALL.backward)(
            queries, poisoned, ranges, attended.log_sum_exp, upstream.output, delta, before
        )

    assert_trees_close(found, (expected[0], jax.tree.map(jnp.add, expected[1], before)), 1e-5)
    assert all(np.signbit(part)[~read.ravel()].all() for part in found[1])


@pytest.mark.skipif(jax.default_backend() != "gpu", reason="needs a GPU, and JAX_PLATFORMS=cuda,cpu")
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("shape", [(4, 4, 128, 128), (14, 2, 128, 128), (9, 3, 64, 64), (4, 4, 192, 128)])
@pytest.mark.parametrize(("count", "keys"), [(512, 2048), (333, 1001)])
def test_it_matches_dense_on_the_card(shape, dtype, count, keys):
    kernel = plan_kernel("pallas", HeadShape(*shape), dtype, shared_memory(jax.devices()[0]))
    for ranges in RANGES:
        assert_matches_dense(kernel, HeadShape(*shape), ranges, dtype, count, keys)


def test_heads_are_split_rather_than_padded():
    widths = [Tile(128, 64).piece_widths(size) for size in (128, 192, 256, 80, 8)]
    assert widths == [[128], [128, 64], [128, 128], [64, 16], [16]]
    assert Tile(64, 32).piece_widths(192) == [64, 64, 64]


def test_tiles_shrink_with_the_card_and_with_wider_heads():
    cases = [(128, 128, 2, 232_448), (128, 128, 2, 101_376), (192, 128, 2, 101_376), (256, 256, 4, 101_376)]
    tiles = [choose_tiles(*case).queries_gradient for case in cases]
    assert tiles == [Tile(128, 64, 8, 3), Tile(128, 64, 8, 2), Tile(64, 32, 4, 3), Tile(16, 16, 4, 2)]


def compile_chunk_loop(kernel, shape, gpu, dtype="bfloat16", tokens=131_072, count=2048):
    """Both passes as training calls them: in a loop of unknown length, under `shard_map`."""
    mesh, whole = device_mesh(absent_devices(gpu, 2)), PartitionSpec()

    def array(dtype, *sizes):
        return jax.ShapeDtypeStruct(sizes, dtype, sharding=NamedSharding(mesh, whole))

    def row(dtype):
        sizes = shape.key_size, shape.value_size
        return KeyValues(*(array(dtype, tokens, shape.kv_heads, size) for size in sizes))

    def loop(d_context, queries, context, ranges, trips):
        def chunk(_, state):
            queries, d_context = state
            output, log_sum_exp = kernel.forward(queries, context, ranges)
            return kernel.backward(queries, context, ranges, log_sum_exp, output, log_sum_exp, d_context)

        return jax.lax.fori_loop(0, trips, chunk, (queries, d_context))

    sharded = jax.shard_map(loop, mesh=mesh, in_specs=whole, out_specs=whole, check_vma=False)
    queries, ends = array(dtype, count, shape.heads, shape.key_size), array("int32", count)
    with compiling_for(mesh):
        inputs = row("float32"), queries, row(dtype), Ranges(ends, ends), array("int32")
        return jax.jit(sharded, donate_argnums=0).lower(*inputs).compile()


@pytest.mark.slow
@needs_plan_extra
@pytest.mark.parametrize("gpu", GPUS)
@pytest.mark.parametrize("shape", [LLAMA, LATENT], ids=["128-128", "192-128"])
def test_it_compiles_for_the_card_and_copies_nothing_as_long_as_a_row(gpu, shape):
    compiled = compile_chunk_loop(plan_kernel("auto", shape, "bfloat16", GPUS[gpu].shared_memory), shape, gpu)
    assert len(re.findall(r'custom_call_target="[^"]*triton', compiled.as_text())) == 3
    # The smallest array of a row's length, its values, is 2 GiB.
    assert compiled.memory_analysis().temp_size_in_bytes < 2**28
