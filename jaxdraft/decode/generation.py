"""The built-in target writes replies.

Speculative decoding, as vLLM does it.

Drafts are greedy at every temperature, which is vLLM's default. For a draft d that is certain, rejection
sampling accepts d with the target's probability p(d), and otherwise draws from p without d. That is the same
as drawing from p and accepting d if it came up, which is what `Slots.advance` does. So the output follows the
target's distribution exactly, and with the same seed it is the output of plain generation. Here p is the
distribution after top-k, top-p and min-p, so a draft token that they cut is always rejected.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from jaxtyping import Float, Int

from jaxdraft.config.target import GREEDY, Sampling
from jaxdraft.decode.acceptance import Drafts
from jaxdraft.decode.prefill import in_rows
from jaxdraft.decode.slots import Prompts, Request, Slots
from jaxdraft.models.target import Target


@dataclass(frozen=True)
class Reply:
    """A prompt that is empty, or leaves no room in the target's context, gets no tokens and no states."""

    key: Any
    token_ids: Int[np.ndarray, "reply"]  # without the prompt; with the end token, if there is one
    finished: bool  # by an end token, not by a limit on the length
    states: Float[np.ndarray, "prompt+reply boundaries hidden"] | None = None


def generate(
    target: Target,
    prompts: Prompts,
    *,
    max_new_tokens: int,
    slots: int,
    sampling: Sampling = GREEDY,
    seed: int = 0,
    boundaries: Sequence[int] = (),
) -> Iterator[Reply]:
    """Yields a reply to each (key, token ids), in the order that they end. Prompts are read as needed.

    A sampled reply depends on the seed, the prompt and its key, if that is an int, or else its number in
    `prompts`. It does not depend on the batch, so a resumed run with int keys draws the same replies.
    """
    batch = Slots(target, prompts, slots, max_new_tokens, sampling, seed, tuple(boundaries))

    def complete(request: Request) -> bool:
        # The last token has a state only once it has been fed, which takes one more pass.
        return request.ended and (not boundaries or request.fed == len(request.tokens))

    while batch.refill() or batch.running or batch.refused:
        if not all(complete(request) for _, request in batch.running):
            batch.advance()
        for request in batch.release(complete):
            states = np.concatenate(request.states) if request.states else None
            yield Reply(request.key, request.reply, request.finished, states)


class Proposer(Protocol):
    """A drafter at work. Its layers' caches are the last of `batch.caches`."""

    @property
    def config(self) -> Any:
        """With the drafter's `layer`, `num_layers` and `boundaries`."""

    def start(self, batch: Slots, row: list[tuple[int, Request]]) -> None:
        """Reads the prompts that have just been given these slots."""

    def propose(self, batch: Slots) -> Int[np.ndarray, "slots draft_tokens"]: ...


@dataclass(frozen=True)
class Speculation:
    """A reply as `generate` gives it, and the drafts that were verified on the way.

    The draft with context length n starts at position n - 2 of the shifted sample. The last draft's accepted
    tokens all count, even those beyond the end token or the length limit.
    """

    key: Any
    token_ids: Int[np.ndarray, "reply"]
    finished: bool
    context_lengths: Int[np.ndarray, "drafts"]
    accepted: Int[np.ndarray, "drafts"]
    proposed: Int[np.ndarray, "drafts draft_tokens"]  # as the target's ids

    def drafts(self, prompt: int) -> Drafts:
        return Drafts.of(prompt, self.context_lengths, self.accepted)


def speculate(
    target: Target,
    proposer: Proposer,
    prompts: Prompts,
    *,
    num_draft_tokens: int,
    max_new_tokens: int,
    slots: int,
    sampling: Sampling = GREEDY,
    seed: int = 0,
) -> Iterator[Speculation]:
    """Takes prompts and yields replies as `generate` does."""
    config = proposer.config
    layers = (config.layer,) * config.num_layers
    batch = Slots(
        target, prompts, slots, max_new_tokens, sampling, seed, config.boundaries, num_draft_tokens, layers
    )
    history: dict[Request, list[list[int]]] = defaultdict(list)
    while (started := batch.refill()) or batch.running or batch.refused:
        for row in in_rows(started, lambda entry: entry[1].fed):
            proposer.start(batch, row)
        drafting = [
            (slot, request, len(request.tokens)) for slot, request in batch.running if not request.ended
        ]
        if drafting:
            proposed = proposer.propose(batch)
            accepted = batch.advance(proposed)
            for slot, request, context_length in drafting:
                history[request].append([context_length, accepted[slot], *proposed[slot]])
        for request in batch.release(lambda request: request.ended):
            table = np.array(history.pop(request, []), int).reshape(-1, 2 + num_draft_tokens)
            yield Speculation(
                request.key, request.reply, request.finished, table[:, 0], table[:, 1], table[:, 2:]
            )
