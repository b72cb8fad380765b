"""`jaxdraft prepare`: conversations to token ids and loss masks."""

from collections.abc import Iterable
from contextlib import ExitStack
from typing import TYPE_CHECKING

from jaxdraft import console, timing
from jaxdraft.config.commands import PrepareSettings
from jaxdraft.models.hf_config import require_teacher, with_generation_config
from jaxdraft.text.chat import Chat
from jaxdraft.text.folder import SKIPPED
from jaxdraft.text.prepare import Prompts, Reply, prepare_data

if TYPE_CHECKING:
    from jaxdraft.backends.base import Backend, OnRefusal
    from jaxdraft.jobs.extract import ReplyStore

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
    settings: PrepareSettings, backend: "Backend | None" = None, store: "ReplyStore | None" = None
) -> dict[str, int]:
    """`run` shares one `backend` among its inputs. `store` takes the states of the replies that it writes."""
    if not backend:
        require_teacher(settings)
    settings = with_generation_config(settings, settings.target)

    def write_replies(chat: Chat, prompts: Prompts, on_refusal: "OnRefusal") -> Iterable[Reply]:
        from jaxdraft.backends import backend_for  # It loads JAX, so only once a reply is wanted.

        nonlocal backend
        backend = backend or stack.enter_context(backend_for(settings))
        with timing.stage("generating"):
            if store:
                store.open()
            return timing.timed("generating", backend.generate(settings, chat, prompts, on_refusal))

    with ExitStack() as stack:
        counts = prepare_data(settings, write_replies, store.add if store else None)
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
