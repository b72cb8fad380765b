"""`jaxdraft prepare`: conversations to token ids and loss masks."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from jaxdraft import console, timing
from jaxdraft.config.commands import PrepareSettings
from jaxdraft.data.dataset import Example
from jaxdraft.errors import BadSample, UserError
from jaxdraft.models.generation_config import with_generation_config
from jaxdraft.models.logits import require_supported
from jaxdraft.text.chat import Chat
from jaxdraft.text.folder import SKIPPED
from jaxdraft.text.prepare import Prompts, Reply, prepare_data

if TYPE_CHECKING:
    from jaxdraft.models.target import Target

_MANY_TIMES = 2
_REMARKS = {
    "replies_written": "Replies that the target wrote",
    "replies_cut_short": "Replies cut short by --max-new-tokens or the context, which have no end token",
    "conversations_cut_short": "Conversations that end early, because the target refused a later prompt",
    "conversations_ended_in_reasoning": "Conversations that end early, at a reply that is all reasoning",
    "replies_kept_as_context": "Replies that are only context: a log's earlier ones, first, empty, weight 0",
    "prompts_of_another_length": "Prompts whose length differs from their log's `usage`",
    "missing_replies_dropped": "Last turns dropped for want of a reply",
    "skipped": f"Conversations skipped, listed in {SKIPPED}",
}


@timing.stage("preparing", announce=True)
def prepare(
    settings: PrepareSettings,
    boundaries: Sequence[int] = (),
    on_example: Callable[[Example], None] | None = None,
    before_replies: Callable[[], None] = lambda: None,
    on_probe: Callable[[str], None] = lambda control: None,
) -> dict[str, int]:
    """`on_example` gets each sample that the target ends, with its states at `boundaries` and the last.

    Before that, `on_probe` gets the target's record of the control prompt.
    """
    require_supported(settings.target)
    settings = with_generation_config(settings, settings.target)
    writer = _Writer(settings, tuple(boundaries) if on_example else (), before_replies, on_probe)
    counts = prepare_data(settings, writer, on_example)
    for key, remark in _REMARKS.items():
        if counts.get(key):
            console.note(f"{remark}: {counts[key]:,}")
    _warn_of_repeats(counts)
    return counts


def _warn_of_repeats(counts: dict[str, int]) -> None:
    tokens = counts["tokens"]
    once = tokens - counts.get("repeated_tokens", 0)
    if tokens >= _MANY_TIMES * once:
        console.warn(
            "the chat template rewrites earlier turns, so each later reply needs its own copy of the "
            f"history. That makes {tokens:,} tokens of about {once:,}, so extracting and training read "
            f"{tokens / once:.1f} times the tokens, though a feature store holds each history once. "
            "To spend less, shorten the longest conversations, or give some of "
            'their replies "weight": 0.'
        )


@dataclass
class _Writer:
    """Loads JAX and the target only once a reply is wanted."""

    _settings: PrepareSettings
    _boundaries: tuple[int, ...]
    _before: Callable[[], None]
    _on_probe: Callable[[str], None]

    def __call__(
        self, chat: Chat, prompts: Prompts, on_refusal: Callable[[int, BadSample], None]
    ) -> Iterable[Reply]:
        self._before()
        with timing.stage("generating"):
            return timing.timed("generating", self._replies(chat, prompts, on_refusal))

    def _replies(
        self, chat: Chat, prompts: Prompts, on_refusal: Callable[[int, BadSample], None]
    ) -> Iterable[Reply]:
        from jaxdraft.backends import openai
        from jaxdraft.backends.builtin import probe_of
        from jaxdraft.backends.client import Server
        from jaxdraft.decode import generation

        settings = self._settings
        if server := Server.from_settings(settings, settings.target):
            return openai.generate(
                server,
                prompts,
                max_new_tokens=settings.max_new_tokens,
                sampling=settings.sampling,
                seed=settings.seed,
                tokenizer=chat.tokenizer,
                on_refusal=on_refusal,
                boundaries=self._boundaries,
                on_probe=self._on_probe,
            )
        if self._boundaries:
            self._on_probe(probe_of(self._target, self._boundaries))
        config = self._target.config
        return generation.generate(
            self._target.stopping_at(chat.end_token_ids),
            prompts,
            max_new_tokens=settings.max_new_tokens,
            slots=settings.generation_slots,
            sampling=settings.sampling,
            seed=settings.seed,
            boundaries=(*self._boundaries, config.num_layers) if self._boundaries else (),
        )

    @cached_property
    def _target(self) -> "Target":
        from jaxdraft.models.target import load_target
        from jaxdraft.sharding import compute_dtype

        settings = self._settings
        try:
            target = load_target(settings.target, compute_dtype(settings.dtype), settings.attention)
        except UserError as error:
            if settings.regenerate:
                raise
            raise UserError(
                f"{error} The target is needed because a conversation ends without a reply; "
                "--missing-replies drop leaves such turns out."
            ) from None
        console.note(
            "The built-in target writes the replies, on one device. For a long job vLLM is several times "
            "faster: see `run --server-command`."
        )
        return target
