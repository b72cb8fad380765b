"""Block sizes for the fused kernel: the largest that fit a card's shared memory."""

from dataclasses import dataclass
from typing import NamedTuple

_NARROWEST = 16  # Of a matrix in a Triton product.


@dataclass(frozen=True)
class Tile:
    """A program holds one block, of lanes or of keys, and visits blocks of the other."""

    held: int
    visited: int
    warps: int = 4
    stages: int = 2  # How deep the loop prefetches.

    def piece_widths(self, size: int) -> list[int]:
        """Triton's sizes are powers of two, so a head is held in pieces: 192 is 128 and 64.

        Triton deals the columns of a product that is wider than tall to its warps, and then every score
        must cross shared memory. So pieces are no wider than a block that can keep its warps busy is tall.
        """
        widest = max(self.held, 64)
        whole, rest = divmod(_padded(size), widest)
        return [widest] * whole + [1 << bit for bit in reversed(range(rest.bit_length())) if rest >> bit & 1]


class Tiles(NamedTuple):
    forward: Tile
    queries_gradient: Tile
    context_gradient: Tile


# Best first. A warp has 16 of the held rows: with more, its float32 sums spill out of its registers.
_CANDIDATES = (
    Tile(128, 64, warps=8, stages=3),
    Tile(128, 64, warps=8, stages=2),
    Tile(128, 32, warps=8, stages=3),
    Tile(128, 32, warps=8, stages=2),
    Tile(64, 32, warps=4, stages=3),
    Tile(64, 32, warps=4, stages=2),
    Tile(32, 32, warps=4, stages=2),
    Tile(32, 16, warps=4, stages=2),
    Tile(16, 16, warps=4, stages=2),
)
# The cards with more than this (Hopper and its heirs) multiply straight from shared memory,
# which keeps one more visited block there.
_LARGE_SHARED_MEMORY = 200_000


def choose_tiles(key_size: int, value_size: int, item_bytes: int, shared_memory: int) -> Tiles:
    """Heads too wide for any tile get the smallest, and the compiler has the last word."""
    key_bytes, value_bytes = (_padded(size) * item_bytes for size in (key_size, value_size))
    both = key_bytes + value_bytes

    def best(held_bytes: int, most_visited: int) -> Tile:
        def fits(tile: Tile) -> bool:
            buffers = tile.stages - (shared_memory < _LARGE_SHARED_MEMORY)
            # Only tall tiles of bfloat16 pass their scores from one product to the next in registers.
            scores = 0 if tile.held >= 64 and item_bytes == 2 else tile.held * tile.visited * item_bytes
            needed = tile.held * held_bytes + buffers * tile.visited * both + scores + 2048
            return tile.visited <= most_visited and needed <= shared_memory

        return next(filter(fits, _CANDIDATES), _CANDIDATES[-1])

    # The context's gradient keeps two sums, which leaves fewer registers for scores.
    return Tiles(best(key_bytes, 64), best(both, 64), best(both, 32))


def _padded(size: int) -> int:
    return -(-size // _NARROWEST) * _NARROWEST
