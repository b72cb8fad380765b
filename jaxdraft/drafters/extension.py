"""Adding tokens to a trained drafter's vocabulary.

The drafter never learnt to rank the new tokens, so with the target's rows they could displace drafts that
were right. The mean of its own rows gives the mean logit, which never wins. A new row starts there, and leans
part of the way towards the target's row, so that it has less to learn.
"""

from collections.abc import Collection

import numpy as np
from jaxtyping import Float

from jaxdraft.drafters.config import DRAFT_IDS, LM_HEAD, HostWeights
from jaxdraft.models.target import TargetHead

# A new token wins only where the target's row would stand this many times as far above the mean as any other.
_MARGIN = 3
_COMPARED_ROWS = 1024


def extended(
    weights: HostWeights, kernels: Collection[str], draft_ids: np.ndarray, head: TargetHead, learning: bool
) -> HostWeights:
    """`kernels` have a column a draft token. An output layer that is not `learning` would never draft a token
    whose row is held back, so it gets the target's rows as they are."""
    old = np.isin(draft_ids, weights[DRAFT_IDS])
    grown = {DRAFT_IDS: draft_ids}
    for name in kernels:
        own = weights[name]
        grown[name] = np.empty((len(own), len(draft_ids)), np.float32)
        grown[name][:, old], grown[name][:, ~old] = own, own.mean(1, np.float32, keepdims=True)
    if (
        len(weights[LM_HEAD]) == head.head.shape[1]
    ):  # A drafter of another width cannot use the target's rows.
        rows = head.head[draft_ids[~old]].astype(np.float32)
        if learning:
            grown[LM_HEAD][:, ~old] += _leaning(rows, weights[LM_HEAD].T, head.head[draft_ids[old]]).T
        else:
            grown[LM_HEAD][:, ~old] = rows.T
    return weights | grown


def _leaning(
    rows: Float[np.ndarray, "new hidden"],
    own: Float[np.ndarray, "old hidden"],
    targets: Float[np.ndarray, "old hidden"],
) -> Float[np.ndarray, "new hidden"]:
    """An output layer that was trained follows the target's only so far, which a regression's slope tells."""
    centre, stride = targets.mean(0, np.float32), len(own) // _COMPARED_ROWS + 1
    theirs, ours = targets[::stride] - centre, own[::stride] - own.mean(0, np.float32)
    slope = np.vdot(ours, theirs) / (np.vdot(theirs, theirs) or 1)
    return slope / _MARGIN * (rows - centre)
