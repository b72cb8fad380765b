"""The regressions' common parts, for first weights that are fitted to training samples on the host."""

from collections.abc import Callable, Iterable

import numpy as np
from jaxtyping import Float

from jaxdraft.data.dataset import Example

Matrix = Float[np.ndarray, "rows columns"]


def first_tokens(
    examples: Iterable[Example], most: int, read: Callable[[np.ndarray], Matrix]
) -> tuple[np.ndarray, Matrix]:
    """Supervised tokens, and what `read` makes of their auxiliary states, normalised.

    It takes only as many `examples` as it needs.
    """
    token_ids, states, count = [], [], 0
    for example in examples:
        chosen = np.flatnonzero(example.loss_mask)[: most - count]
        token_ids.append(example.token_ids[chosen])
        states.append(normed(read(example.aux_states[chosen])))
        if (count := count + len(chosen)) == most:
            break
    return (np.concatenate(token_ids), np.concatenate(states)) if count else (np.zeros(0), np.zeros((0, 0)))


def with_ridge(gram: Matrix, share: float = 0.01) -> Matrix:
    return gram + np.diag(np.full(len(gram), share * gram.diagonal().mean() + 1e-12, gram.dtype))


def normed(rows: np.ndarray) -> Matrix:
    rows = rows.astype(np.float32)
    return rows / np.sqrt((rows**2).mean(-1, keepdims=True) + 1e-12)
