"""Which of the fields that nobody read a user would miss: those with text, turns, a weight or a setting."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from jaxdraft.data.text.fields import CONTENT, FIELDS, REASONING, TOKENS, field_name
from jaxdraft.data.text.turns import Turn

_LISTED = 30

_TEXTS = FIELDS - {"user", "turns", "category"} | {*CONTENT, *REASONING}
_TEXTS |= {"rejected", "choices", "target", "targets", "reference", "summary", "documents"}
# These change what is supervised, or what the model was given, whatever their value.
_SETTINGS = {*TOKENS, *REASONING, "labels", "position_ids", "seq_lengths", "error"}
_SETTINGS |= {"kto_tag", "train", "training", "trainable", "loss", "masked"}
_SETTINGS |= {"reasoning_effort", "enable_thinking", "chat_template", "chat_template_kwargs", "channel"}
_SETTINGS |= {"continue_final_message", "prefix", "partial", "previous_response_id", "tools", "functions"}
_SETTINGS |= {"tool_calls", "function_call", "attachments"}
_MEDIA = re.compile(r"(.*_)?(image|img|video|audio|pixel)s?(_.*)?")
# Under a name such as `response_a`, even one word is text.
_TEXT_NAME = re.compile(
    r"(.*_)?(prompt|instruction|question|response|answer|output|completion|generation|solution|text|content"
    r"|message|thought|reasoning|rationale|explanation|chosen|rejected)s?(_\w|_?\d+)?"
)
_WEIGHT = re.compile(r"(.*_)?(weight|mask)s?")
_METADATA = re.compile(
    r"(.*_)?(id|uuid|model|source|dataset|origin|url|path|name|author|licen[cs]e|lang|language|category|domain"
    r"|topic|subject|tags?|type|split|version|date|time|timestamp|at|agent|country|state|user|stop"
    r"|meta|metadata|info|headers?|usage|logprobs|moderation)"
)
_PROSE = re.compile(r"[^\W\d]{2}\W*\s\w|\w\s\W*[^\W\d]{2}|\w[.?!]$|[^\x00-\x7f]")


def worth_naming(fields: Iterable[tuple[str, Any]], turns: Sequence[Turn] = ()) -> Iterator[str]:
    """Leaves out a field that only repeats the turns."""
    read = {text.strip() for turn in turns for text in (turn.content, turn.reasoning)} | {""}
    for written, value in fields:
        name = field_name(written)
        is_setting = name in _SETTINGS or _WEIGHT.fullmatch(name) or (name == "label" and value is False)
        if isinstance(value, str) and value.strip() in read:
            continue
        is_medium = _MEDIA.fullmatch(name) and isinstance(value, str | list | dict)
        if is_setting or is_medium or _has_text(name, value, read):
            yield written


def _has_text(name: str, value: Any, read: set[str], in_metadata: bool = False) -> bool:
    """Within metadata, only a name such as `content` or `system` makes text."""
    in_metadata = in_metadata or bool(_METADATA.fullmatch(name))
    if isinstance(value, dict):
        return any(_has_text(field_name(key), item, read, in_metadata) for key, item in value.items())
    if isinstance(value, list):
        return any(_has_text(name, item, read, in_metadata) for item in value if not isinstance(item, int))
    if not isinstance(value, str) or value.strip() in read:
        return False
    return name in _TEXTS or (not in_metadata and bool(_TEXT_NAME.fullmatch(name) or _PROSE.search(value)))


def describe(counts: Counter[str], total: int) -> str:
    named = [f"`{name}` in {count:,}" for name, count in counts.most_common(_LISTED)]
    more = [f"{len(counts) - _LISTED:,} more fields"] if len(counts) > _LISTED else []
    return f"these fields are not read: {', '.join(named + more)}, of {total:,} record{'s' * (total > 1)}"
