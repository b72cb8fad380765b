"""The built-in target writes replies, by continuous batching: a slot that ends takes the next prompt.

Plain generation is the case of speculative decoding in which every draft is empty.

Drafts are greedy at every temperature, which is vLLM's default. For a draft d that is certain, rejection
sampling accepts d with the target's probability p(d), and otherwise draws from p without d. That is the same
as drawing from p and accepting d if it came up, which is what `Slots.advance` does. So the output follows the
target's distribution exactly, and with the same seed it is the output of plain generation. Here p is the
distribution after top-k, top-p and min-p, so a draft token that they cut is always rejected.
"""

import functools
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxdraft.config.target import GREEDY, Sampling
from jaxdraft.data.dataset import require_known_ids
from jaxdraft.decode.acceptance import Drafts
from jaxdraft.decode.cache import FREE, PAGE_TOKENS, Cache, PagedCaches, attend_cached, write
from jaxdraft.decode.prefill import Packed, embed, in_rows, padded, prefill
from jaxdraft.decode.sampling import next_tokens
from jaxdraft.models.architecture import LayerConfig
from jaxdraft.models.layers import Weights
from jaxdraft.models.target import Target, build_layer
from jaxdraft.ops.attention import KeyValues

Prompts = Iterable[tuple[Any, Sequence[int] | np.ndarray]]

# A prefill reads every weight, however few its tokens, so it waits until this share of the slots is free.
_REFILL_SHARE = 1 / 16
# Below this many slots, a smaller batch saves less than its compilation costs.
_FEWEST_SLOTS = 8
_SLOT_COUNTS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512)
# No request starts beyond this share of the cache's memory. The rest is for those that run to grow into.
_STARTING_SHARE = 3 / 4


@dataclass(frozen=True)
class Reply:
    """A prompt that is empty, or leaves no room in the target's context, gets no tokens and no states."""

    key: Any
    token_ids: Int[np.ndarray, "reply"]  # without the prompt; with the end token, if there is one
    finished: bool  # by an end token, not by a limit on the length
    states: Float[np.ndarray, "prompt+reply boundaries hidden"] | None = None


@dataclass(frozen=True, kw_only=True)
class Speculation(Reply):
    """A reply, and the drafts that were verified on the way.

    The draft with context length n starts at position n - 2 of the shifted sample. The last draft's accepted
    tokens all count, even those beyond the end token or the length limit.
    """

    context_lengths: Int[np.ndarray, "drafts"]
    accepted: Int[np.ndarray, "drafts"]
    proposed: Int[np.ndarray, "drafts draft_tokens"]  # as the target's ids

    def drafts(self, prompt: int) -> Drafts:
        return Drafts.of(prompt, self.context_lengths, self.accepted)


class Confirmed(NamedTuple):
    """What the target's last pass added to each slot: `counts` positions from `starts`, then padding."""

    states: Float[np.ndarray, "slots width boundaries hidden"]
    token_ids: Int[np.ndarray, "slots width"]  # the token that follows each state
    starts: Int[np.ndarray, "slots"]
    counts: Int[np.ndarray, "slots"]


class Proposer(Protocol):
    """A drafter at work. Position t pairs the target's states at t with the token at t+1."""

    @property
    def config(self) -> Any:
        """With the drafter's `layer`, `num_layers`, `boundaries` and `target_hidden_size`."""

    def prefill(self, packed: Packed, states: np.ndarray) -> Sequence[KeyValues]:
        """Each layer's keys and values for these prompts."""

    def draft(self, caches: list[Cache], confirmed: Confirmed) -> tuple[Array, list[Cache]]:
        """`width - 1` draft tokens for each slot, and its layers' caches after them."""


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
    for request in Slots(target, prompts, slots, max_new_tokens, sampling, seed, tuple(boundaries)):
        states = np.concatenate(request.states) if request.states else None
        yield Reply(request.key, request.reply, request.finished, states)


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
    boundaries = proposer.config.boundaries
    batch = Slots(
        target, prompts, slots, max_new_tokens, sampling, seed, boundaries, proposer, num_draft_tokens
    )
    for request in batch:
        table = np.array(request.drafts, int).reshape(-1, 2 + num_draft_tokens)
        yield Speculation(
            request.key,
            request.reply,
            request.finished,
            context_lengths=table[:, 0],
            accepted=table[:, 1],
            proposed=table[:, 2:],
        )


def stream_of(number: int, prompt: list[int]) -> int:
    return zlib.crc32(f"{number} {prompt}".encode())


@dataclass(eq=False)
class Request:
    key: Any
    stream: int  # with the seed and a token's position, this decides the token's random draw
    tokens: list[int]  # the prompt, then the reply so far
    prompt_length: int
    limit: int  # on the length of `tokens`
    fed: int = 0  # the tokens that the target has read
    finished: bool = False  # by an end token
    states: list[Float[np.ndarray, "tokens boundaries hidden"]] = field(default_factory=list)  # one a pass
    drafts: list[list[int]] = field(default_factory=list)  # context length, accepted count, draft tokens

    @property
    def ended(self) -> bool:
        return self.finished or len(self.tokens) >= self.limit

    @property
    def reply(self) -> Int[np.ndarray, "tokens"]:
        return np.array(self.tokens[self.prompt_length :], np.int32)


@dataclass(eq=False)
class Slots:
    """The requests in flight. Iterating decodes them, and gives each once it is complete."""

    target: Target
    prompts: Prompts
    most_slots: int
    max_new_tokens: int
    sampling: Sampling
    seed: int
    boundaries: tuple[int, ...]
    proposer: Proposer | None = None  # The caches of its layers follow the target's.
    num_draft_tokens: int = 0

    def __post_init__(self) -> None:
        configs = [self.target.config, *([self.proposer.config] if self.proposer else [])]
        layers = [config.layer for config in configs for _ in range(config.num_layers)]
        self.caches = PagedCaches(layers, self.target.dtype)
        self.requests: list[Request | None] = []
        self._unread = self._read_prompts()
        self._waiting: deque[Request] = deque()  # for want of memory
        self._refused: list[Request] = []

    def __iter__(self) -> Iterator[Request]:
        while self.refill() or self.running or self._refused:
            if not all(self._is_complete(request) for _, request in self.running):
                self.advance()
            yield from self.release(self._is_complete)

    @property
    def running(self) -> list[tuple[int, Request]]:
        return [(slot, request) for slot, request in enumerate(self.requests) if request]

    def refill(self) -> list[tuple[int, Request]]:
        """Starts waiting prompts, and gives each its first token. Makes room for the next `advance`."""
        while len(self.running) > 1 and self._pages_wanted() > self.caches.most_pages:
            self._preempt(*min(self.running, key=lambda entry: len(entry[1].tokens)))
        admitted = self._admit()
        if not (admitted or self.running):
            return []
        self._fit_slots(len(self.running) + len(admitted))
        free = (slot for slot, request in enumerate(self.requests) if not request)
        started = list(zip(free, admitted, strict=False))
        for slot, request in started:
            self.requests[slot] = request
        self.caches.allocate({slot: self._pages_of(request) for slot, request in self.running})
        for row in in_rows(started, lambda entry: len(entry[1].tokens)):
            self._prefill(row)
            if self.proposer:
                self._prefill_drafter(self.proposer, row)
        return started

    def advance(self) -> None:
        """One pass of the target over each slot's newest token and its draft.

        The target picks its own token at every position, and a draft token is accepted if it is that token.
        """
        token_ids = np.zeros((len(self.requests), 1 + self.num_draft_tokens), np.int32)
        starts = np.zeros(len(token_ids), np.int32)
        for slot, request in self.running:
            token_ids[slot, 0], starts[slot] = request.tokens[-1], request.fed
        if self.proposer:
            token_ids[:, 1:] = self._draft(self.proposer)
        positions = starts[:, None] + np.arange(token_ids.shape[1], dtype=np.int32)
        passed = self._extend(token_ids, jnp.asarray(positions))
        picked = self._pick(passed[-1], self.running, positions, token_ids[:, 1:])
        accepted = np.cumprod(picked[:, :-1] == token_ids[:, 1:], axis=1).sum(axis=1)
        states = [np.asarray(passed[boundary]) for boundary in self.boundaries]
        for slot, request in self.running:
            if self.proposer and not request.ended:
                draft = token_ids[slot, 1:].tolist()
                request.drafts.append([len(request.tokens), int(accepted[slot]), *draft])
            gained = int(accepted[slot]) + 1
            request.fed += gained
            if states:
                request.states.append(np.stack([state[slot, :gained] for state in states], axis=1))
            self._append(request, picked[slot, :gained])

    def release(self, complete: Callable[[Request], bool]) -> Iterator[Request]:
        """Gives up the complete requests, and those that were refused: they have read and written nothing."""
        while self._refused:
            yield self._refused.pop(0)
        for slot, request in self.running:
            if complete(request):
                self._vacate(slot)
                yield request

    def _is_complete(self, request: Request) -> bool:
        # The last token has a state only once it has been fed, which takes one more pass.
        lacks_state = bool(self.boundaries) and not self.proposer and request.fed != len(request.tokens)
        return request.ended and not lacks_state

    def _read_prompts(self) -> Iterator[Request]:
        for order, (key, prompt) in enumerate(self.prompts):
            token_ids = np.asarray(prompt, np.int64)
            require_known_ids(token_ids, self.target.config.vocab_size, lambda: "A prompt")
            stream = stream_of(key if isinstance(key, int) else order, token_ids.tolist())
            limit = min(len(token_ids) + self.max_new_tokens, self.target.config.max_positions)
            request = Request(key, stream, token_ids.tolist(), len(token_ids), limit)
            if 0 < len(token_ids) < limit:
                yield request
            else:
                self._refused.append(request)

    def _pages_of(self, request: Request) -> int:
        """Enough for a prefill and the `advance` after it."""
        return -(-(len(request.tokens) + 1 + self.num_draft_tokens) // PAGE_TOKENS)

    def _pages_wanted(self) -> int:
        return sum(self._pages_of(request) for _, request in self.running)

    def _vacate(self, slot: int) -> None:
        self.requests[slot] = None
        self.caches.move(slot, FREE)

    def _preempt(self, slot: int, request: Request) -> None:
        """A later prefill makes its keys and states again, and picks the same last token."""
        self._vacate(slot)
        request.tokens.pop()
        request.finished, request.states = False, []
        self._waiting.appendleft(request)

    def _admit(self) -> list[Request]:
        admitted: list[Request] = []
        free, pages = self.most_slots - len(self.running), self._pages_wanted()
        if free < self.most_slots * _REFILL_SHARE:
            return []
        while len(admitted) < free:
            if not (request := self._waiting.popleft() if self._waiting else next(self._unread, None)):
                break
            if pages and pages + self._pages_of(request) > self.caches.most_pages * _STARTING_SHARE:
                self._waiting.appendleft(request)
                break
            pages += self._pages_of(request)
            admitted.append(request)
        return admitted

    def _fit_slots(self, needed: int) -> None:
        """An idle slot costs as much arithmetic as a busy one."""
        counts = (count for count in _SLOT_COUNTS if count >= max(needed, _FEWEST_SLOTS))
        if (count := min(next(counts, self.most_slots), self.most_slots)) == len(self.requests):
            return
        running = self.running
        for new, (old, _) in enumerate(running):
            self.caches.move(old, new)
        self.requests = [*(request for _, request in running), *[None] * (count - len(running))]

    def _prefill(self, row: list[tuple[int, Request]]) -> None:
        slots, requests = zip(*row, strict=True)
        packed = Packed.of([request.tokens for request in requests], share=True)
        destinations = jax.device_put(packed.destinations(slots, len(self.requests)))

        def keep(layer: int, context: KeyValues) -> None:
            self.caches.layers[layer] = write(self.caches.layers[layer], context, *destinations)

        states = np.asarray(
            prefill(self.target, packed, (*self.boundaries, self.target.config.num_layers), keep)
        )
        count = max(1 << (len(row) - 1).bit_length(), _FEWEST_SLOTS)
        last = padded(packed.token_at[packed.starts[1:] - 1], count)[:, None]
        picked = self._pick(states[last, -1], list(enumerate(requests)), packed.positions[last], last[:, 1:])
        for number, request in enumerate(requests):
            request.fed = len(request.tokens)
            if self.boundaries:
                request.states.append(states[packed.tokens_of(number), :-1])
            self._append(request, picked[number])

    def _prefill_drafter(self, proposer: Proposer, row: list[tuple[int, Request]]) -> None:
        slots, requests = zip(*row, strict=True)
        packed = Packed.of([request.tokens[1:] for request in requests])
        states = padded(np.concatenate([request.states[0] for request in requests]), len(packed.token_ids))
        destinations = packed.destinations(slots, len(self.requests))
        for layer, context in enumerate(proposer.prefill(packed, states), self.target.config.num_layers):
            self.caches.layers[layer] = write(self.caches.layers[layer], context, *destinations)
        for request in requests:
            request.states = [request.states[0][-1:]]

    def _draft(self, proposer: Proposer) -> Int[np.ndarray, "slots draft_tokens"]:
        shape = (len(self.requests), 1 + self.num_draft_tokens)
        states = np.zeros(
            (*shape, len(self.boundaries), proposer.config.target_hidden_size), self.target.dtype
        )
        token_ids = np.zeros(shape, np.int32)
        starts, counts = np.zeros(shape[0], np.int32), np.ones(shape[0], np.int32)
        for slot, request in self.running:
            newest = request.states.pop()
            counts[slot] = count = len(newest)
            starts[slot] = request.fed - count
            states[slot, :count], token_ids[slot, :count] = newest, request.tokens[-count:]
        caches, first = self.caches.layers, self.target.config.num_layers
        proposed, caches[first:] = proposer.draft(
            caches[first:], Confirmed(states, token_ids, starts, counts)
        )
        return np.asarray(proposed)

    def _extend(self, token_ids: np.ndarray, positions: Array) -> list[Array]:
        """The states at every boundary."""
        config = self.target.config
        states = [embed(self.target.embedding, token_ids)]
        for number, (weights, window) in enumerate(zip(self.target.layers, config.windows, strict=True)):
            hidden, self.caches.layers[number] = _layer(
                config.layer, window, weights, self.caches.layers[number], states[-1], positions
            )
            states.append(hidden)
        return states

    def _pick(
        self,
        last_state: Array | np.ndarray,
        rows: list[tuple[int, Request]],
        positions: Int[np.ndarray, "rows width"],
        drafts: Int[np.ndarray, "rows width-1"],
    ) -> Int[np.ndarray, "rows width"]:
        # Only penalties look at the tokens so far.
        length = max(1 << int(positions.max()).bit_length(), 1024)
        token_ids = np.zeros((len(positions), length if self.sampling.penalties else 0), np.int32)
        streams, prompt_lengths = np.zeros(len(positions), np.uint32), np.zeros(len(positions), np.int32)
        for row, request in rows:
            streams[row], prompt_lengths[row] = request.stream, request.prompt_length
            if self.sampling.penalties:
                token_ids[row, : positions[row, -1] + 1] = [*request.tokens, *drafts[row]]
        layer, head = self.target.config.layer, self.target.head
        sequences = streams, token_ids, prompt_lengths
        return np.asarray(
            next_tokens(layer, self.sampling, head, last_state, self.seed, positions, *sequences)
        )

    def _append(self, request: Request, token_ids: np.ndarray) -> None:
        for token in token_ids.tolist():
            if not request.ended:
                request.tokens.append(token)
                request.finished = token in self.target.config.eos_token_ids


@functools.partial(jax.jit, static_argnames=("config", "window"), donate_argnames="cache")
def _layer(
    config: LayerConfig, window: int | None, weights: Weights, cache: Cache, hidden: Array, positions: Array
) -> tuple[Array, Cache]:
    def attend(queries: Array, own: KeyValues) -> Array:
        nonlocal cache
        output, cache = attend_cached(cache, queries, own, positions, window)
        return output

    hidden = build_layer(config, weights)(hidden, positions, attend)
    return hidden, cache
