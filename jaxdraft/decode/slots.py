"""Continuous batching: the target writes many replies at once, and a slot that ends takes the next prompt.

Plain generation is the case of speculative decoding in which every draft is empty.
"""

import functools
import math
import os
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxdraft.config.target import Sampling
from jaxdraft.data.dataset import require_known_ids
from jaxdraft.decode.prefill import (
    FREE,
    PAGE_TOKENS,
    Cache,
    Packed,
    attend_cached,
    embed,
    empty_cache,
    in_rows,
    padded,
    prefill,
    resized,
    rounded_size,
    write,
)
from jaxdraft.decode.sampling import draw, penalized
from jaxdraft.models.architecture import LayerConfig
from jaxdraft.models.layers import Weights
from jaxdraft.models.target import Target, build_layer, head_logits
from jaxdraft.ops.attention import KeyValues

Prompts = Iterable[tuple[Any, Sequence[int] | np.ndarray]]

# A prefill reads every weight, however few its tokens, so it waits until this share of the slots is free.
_REFILL_SHARE = 1 / 16
# Below this many slots, a smaller batch saves less than its compilation costs.
_FEWEST_SLOTS = 8
_SLOT_COUNTS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512)
_FEWEST_PAGES = 32
# No request starts beyond this share of the cache's memory. The rest is for those that run to grow into.
_STARTING_SHARE = 3 / 4


@dataclass(eq=False)
class Request:
    key: Any
    stream: int  # with the seed and a token's position, this decides the token's random draw
    tokens: list[int]  # the prompt, then the reply so far
    prompt_length: int
    limit: int  # on the length of `tokens`
    fed: int = 0  # the tokens that the target has read
    pages: int = 0  # of the cache
    finished: bool = False  # by an end token
    states: list[Float[np.ndarray, "tokens boundaries hidden"]] = field(default_factory=list)  # one a pass

    @property
    def ended(self) -> bool:
        return self.finished or len(self.tokens) >= self.limit

    @property
    def reply(self) -> Int[np.ndarray, "tokens"]:
        return np.array(self.tokens[self.prompt_length :], np.int32)


@dataclass(eq=False)
class Slots:
    """The requests in flight and their caches, whose size follows the sum of the requests' lengths."""

    target: Target
    prompts: Prompts
    most_slots: int
    max_new_tokens: int
    sampling: Sampling
    seed: int
    boundaries: tuple[int, ...]
    num_draft_tokens: int = 0
    drafter_layers: tuple[LayerConfig, ...] = ()  # their caches follow the target's in `caches`

    def __post_init__(self) -> None:
        self.requests: list[Request | None] = []
        self.caches: list[Cache] = []
        self.refused: list[Request] = []
        self._layers = (self.target.config.layer,) * self.target.config.num_layers + self.drafter_layers
        self._table = np.zeros((0, 2), np.int32)  # of all the caches
        self._unread = self._read_prompts()
        self._waiting: deque[Request] = deque()  # for want of memory
        token_size = sum(math.prod(layer.key_shape) + math.prod(layer.value_shape) for layer in self._layers)
        self._most_pages = _cache_budget() // (PAGE_TOKENS * token_size * self.target.dtype.itemsize)

    @property
    def running(self) -> list[tuple[int, Request]]:
        return [(slot, request) for slot, request in enumerate(self.requests) if request]

    def refill(self) -> list[tuple[int, Request]]:
        """Starts waiting prompts, and gives each its first token. Makes room for the next `advance`."""
        while len(self.running) > 1 and self._pages_wanted() > self._most_pages:
            self._preempt(*min(self.running, key=lambda entry: len(entry[1].tokens)))
        admitted = self._admit()
        if not (admitted or self.running):
            return []
        self._fit_slots(len(self.running) + len(admitted))
        free = (slot for slot, request in enumerate(self.requests) if not request)
        started = list(zip(free, admitted, strict=False))
        for slot, request in started:
            self.requests[slot] = request
        self._give_pages()
        for row in in_rows(started, lambda entry: len(entry[1].tokens)):
            self._prefill(row)
        return started

    def advance(self, drafts: Int[np.ndarray, "slots draft_tokens"] | None = None) -> np.ndarray:
        """One pass of the target over each slot's newest token and its draft. Returns the accepted counts.

        The target picks its own token at every position, and a draft token is accepted if it is that token.
        """
        token_ids = np.zeros((len(self.requests), 1 + self.num_draft_tokens), np.int32)
        starts = np.zeros(len(token_ids), np.int32)
        for slot, request in self.running:
            token_ids[slot, 0], starts[slot] = request.tokens[-1], request.fed
        if drafts is not None:
            token_ids[:, 1:] = drafts
        positions = starts[:, None] + np.arange(token_ids.shape[1], dtype=np.int32)
        passed = self._extend(token_ids, jnp.asarray(positions))
        picked = self._pick(passed[-1], self.running, positions, token_ids[:, 1:])
        accepted = np.cumprod(picked[:, :-1] == token_ids[:, 1:], axis=1).sum(axis=1)
        states = [np.asarray(passed[boundary]) for boundary in self.boundaries]
        for slot, request in self.running:
            gained = int(accepted[slot]) + 1
            request.fed += gained
            if states:
                request.states.append(np.stack([state[slot, :gained] for state in states], axis=1))
            self._append(request, picked[slot, :gained])
        return accepted

    def release(self, complete: Callable[[Request], bool]) -> Iterator[Request]:
        """Gives up the complete requests, and those that were refused: they have read and written nothing."""
        while self.refused:
            yield self.refused.pop(0)
        for slot, request in self.running:
            if complete(request):
                self._vacate(slot)
                yield request

    def _read_prompts(self) -> Iterator[Request]:
        for order, (key, prompt) in enumerate(self.prompts):
            token_ids = np.asarray(prompt, np.int64)
            require_known_ids(token_ids, self.target.config.vocab_size, lambda: "A prompt")
            stream = zlib.crc32(f"{key if isinstance(key, int) else order} {token_ids.tolist()}".encode())
            limit = min(len(token_ids) + self.max_new_tokens, self.target.config.max_positions)
            request = Request(key, stream, token_ids.tolist(), len(token_ids), limit)
            if 0 < len(token_ids) < limit:
                yield request
            else:
                self.refused.append(request)

    def _pages_of(self, request: Request) -> int:
        """Enough for a prefill and the `advance` after it."""
        return -(-(len(request.tokens) + 1 + self.num_draft_tokens) // PAGE_TOKENS)

    def _pages_wanted(self) -> int:
        return sum(self._pages_of(request) for _, request in self.running)

    def _vacate(self, slot: int) -> None:
        self.requests[slot] = None
        self._table[self._table[:, 0] == slot, 0] = FREE

    def _preempt(self, slot: int, request: Request) -> None:
        """A later prefill makes its keys and states again, and picks the same last token."""
        self._vacate(slot)
        request.tokens.pop()
        request.pages, request.finished, request.states = 0, False, []
        self._waiting.appendleft(request)

    def _admit(self) -> list[Request]:
        admitted: list[Request] = []
        free, pages = self.most_slots - len(self.running), self._pages_wanted()
        if free < self.most_slots * _REFILL_SHARE:
            return []
        while len(admitted) < free:
            if not (request := self._waiting.popleft() if self._waiting else next(self._unread, None)):
                break
            if pages and pages + self._pages_of(request) > self._most_pages * _STARTING_SHARE:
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
            self._table[self._table[:, 0] == old, 0] = new
        self.requests = [*(request for _, request in running), *[None] * (count - len(running))]

    def _give_pages(self) -> None:
        """Attention reads every page, so the caches have few to spare."""
        wanted = self._pages_wanted()
        # Shrinking waits for a margin, or a steady load would resize at every step.
        if not wanted <= len(self._table) <= rounded_size(wanted * 9 // 8, _FEWEST_PAGES):
            self._resize(min(rounded_size(wanted, _FEWEST_PAGES), max(self._most_pages, wanted)))
        free = iter(np.flatnonzero(self._table[:, 0] == FREE))
        for slot, request in self.running:
            while request.pages < self._pages_of(request):
                self._table[next(free)] = slot, request.pages
                request.pages += 1
        table = self._table.copy()  # A device may read it after it has changed.
        self.caches = [cache._replace(table=table) for cache in self.caches]

    def _resize(self, pages: int) -> None:
        used = np.flatnonzero(self._table[:, 0] != FREE).astype(np.int32)
        self._table = padded(self._table[used], pages, FREE)
        if not self.caches:
            self.caches = [empty_cache(layer, self._table, self.target.dtype) for layer in self._layers]
            return
        for number, cache in enumerate(self.caches):  # One at a time, so that only one exists twice.
            self.caches[number] = jax.block_until_ready(resized(cache, padded(used, pages)))

    def _prefill(self, row: list[tuple[int, Request]]) -> None:
        slots, requests = zip(*row, strict=True)
        packed = Packed.of([request.tokens for request in requests], share=True)
        destinations = jax.device_put(packed.destinations(slots, len(self.requests)))

        def keep(layer: int, context: KeyValues) -> None:
            self.caches[layer] = write(self.caches[layer], context, *destinations)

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

    def _extend(self, token_ids: np.ndarray, positions: Array) -> list[Array]:
        """The states at every boundary."""
        config = self.target.config
        states = [embed(self.target.embedding, token_ids)]
        for number, (weights, window) in enumerate(zip(self.target.layers, config.windows, strict=True)):
            hidden, self.caches[number] = _layer(
                config.layer, window, weights, self.caches[number], states[-1], positions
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
        layer, head, sequences = (
            self.target.config.layer,
            self.target.head,
            (streams, token_ids, prompt_lengths),
        )
        return np.asarray(_pick(layer, self.sampling, head, last_state, self.seed, positions, *sequences))

    def _append(self, request: Request, token_ids: np.ndarray) -> None:
        for token in token_ids.tolist():
            if not request.ended:
                request.tokens.append(token)
                request.finished = token in self.target.config.eos_token_ids


def _cache_budget() -> int:
    """Bytes: half of what an accelerator has free, or a quarter of the host's memory."""
    if stats := jax.local_devices()[0].memory_stats():
        return (stats["bytes_limit"] - stats["bytes_in_use"]) // 2
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // 4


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


@functools.partial(jax.jit, static_argnames=("config", "sampling"))
def _pick(
    config: LayerConfig,
    sampling: Sampling,
    head: Weights,
    last_state: Float[Array, "slots width hidden"],
    seed: int,
    positions: Int[Array, "slots width"],
    streams: Int[Array, "slots"],
    token_ids: Int[Array, "slots tokens"],
    prompt_lengths: Int[Array, "slots"],
) -> Int[Array, "slots width"]:
    logits = head_logits(config, head, last_state)
    if sampling.greedy:
        return logits.argmax(-1)

    def pick(logits: Array, position: Array, stream: Array, token_ids: Array, prompt_length: Array) -> Array:
        if sampling.penalties:
            logits = penalized(logits, token_ids, prompt_length, position, sampling)
        key = jax.random.fold_in(jax.random.fold_in(jax.random.key(seed), stream), position)
        return draw(key, logits, sampling)

    of_slot = jax.vmap(pick, (0, 0, None, None, None))
    return jax.vmap(of_slot)(logits, positions, streams, token_ids, prompt_lengths)
