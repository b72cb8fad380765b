"""The two sizes of the check. The first is the head of configs/kimi-k2.5.yaml."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

# A part yields its figures as it finds them, and raises if something is wrong.
Figures = Iterator[dict[str, Any]]


@dataclass(frozen=True)
class Size:
    hidden: int
    heads: int
    head_size: int
    intermediate: int
    vocab: int
    draft_vocab: int
    ttt_steps: int
    row: int
    sample: int
    timed_steps: int
    matrix: int  # the side of the product that gives the card's rate
    queries: int  # in a check of the kernels
    long_row: int  # for the same check
    target_hidden: int  # of the target that writes text
    prompts: int


SIZES = {
    "kimi": Size(7168, 64, 128, 18432, 163840, 32000, 3, 32768, 2048, 3, 8192, 256, 20480, 512, 256),
    "tiny": Size(64, 2, 16, 96, 256, 64, 2, 128, 32, 2, 256, 32, 512, 32, 8),
}
