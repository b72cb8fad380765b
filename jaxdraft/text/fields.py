"""A record's fields: their spellings, their values, and which of those left unread a user would miss."""

import functools
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from jaxdraft.errors import BadSample

MAX_NESTING = 64
TOO_DEEP = f"it is nested more than {MAX_NESTING} deep"
RESHAPE = 'reshape it with jq, as in docs/conversations.md, "Other logs"'

# Where a record has several of a kind, the first counts.
MESSAGES = ("messages", "conversations", "conversation", "chat", "dialog", "dialogue", "turns")
PROMPTS = (
    "prompt",
    "instruction",
    "question",
    "query",
    "problem",
    "user",
    "human",
    "input",
    "inputs",
    "request",
)
PREFERRED = ("chosen", "chosen_response", "preferred_output", "preferred_completion")
REPLIES = ("response", "output", "completion", "reply", "assistant", "solution", *PREFERRED, "answer")
SYSTEM = ("system", "system_prompt", "system_message", "instructions")
REASONING = ("reasoning_content", "reasoning", "thinking")
CONTENT = ("content", "value", "text", "parts", "refusal")
TOKENS = ("input_ids", "token_ids")
MASKS = ("loss_mask", "assistant_masks", "assistant_mask", "completion_mask")
ENDINGS = ("finish_reason", "stop_reason", "matched_stop", "done_reason")
MEDIA = ("images", "image", "videos", "video", "audios", "audio")

MAIN_FIELDS = frozenset((*MESSAGES, *PROMPTS, *TOKENS, "chosen", "text", "request_body"))
FIELDS = MAIN_FIELDS | {*REPLIES, *SYSTEM, *MASKS, "labels", "category", "tools", "history", "context"}

_SURROGATE = re.compile("[\ud800-\udfff]")

# What an unread field's name or value says about whether a user would miss it.
_TEXTS = FIELDS - {"user", "turns", "category"} | {*CONTENT, *REASONING}
_TEXTS |= {"rejected", "choices", "target", "targets", "reference", "summary", "documents"}
# These change what is supervised, or what the model was given, whatever their value.
_SETTINGS = {*TOKENS, *REASONING, "labels", "position_ids", "seq_lengths", "error"}
_SETTINGS |= {"kto_tag", "train", "training", "trainable", "loss", "masked"}
_SETTINGS |= {"reasoning_effort", "enable_thinking", "chat_template", "chat_template_kwargs", "channel"}
_SETTINGS |= {"continue_final_message", "prefix", "partial", "previous_response_id", "tools", "functions"}
_SETTINGS |= {"tool_calls", "function_call", "attachments"}
_MEDIA_NAME = re.compile(r"(.*_)?(image|img|video|audio|pixel)s?(_.*)?")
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


@functools.lru_cache(maxsize=1024)
def field_name(written: str) -> str:
    """Makes `Loss Mask`, `loss-mask` and `lossMask` alike."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|[\s-]+", "_", written.strip().lstrip("\ufeff"))
    return words.lower()


class Fields(dict[str, Any]):
    """The fields of a JSON object that have not been taken yet, by `field_name`.

    A table fills absent fields with nulls or empty cells, so those count as absent.
    """

    def __init__(self, value: Any, what: str = "it") -> None:
        if not isinstance(value, dict):
            raise BadSample(f"{what} must be a JSON object, and is {value!r:.40}")
        present = [key for key, item in value.items() if item not in (None, "", [])]
        self._written = {field_name(key): key for key in present}
        if len(self._written) < len(present):
            raise BadSample(f"{what} has two fields whose names differ only in spelling")
        super().__init__((name, value[key]) for name, key in self._written.items())
        self._parts: list[Fields] = []

    def first(self, *names: str) -> str | None:
        for name in names:
            if name in self:
                return name
        return None

    def take(self, *names: str) -> Any:
        """Removes and returns the first of these that is there."""
        return self.pop(name) if (name := self.first(*names)) else None

    def part(self, value: Any, what: str = "it") -> "Fields":
        """An object within this one. What is left of it counts as left of this."""
        self._parts.append(fields := Fields(value, what))
        return fields

    def absorb(self, value: dict[str, Any]) -> None:
        """Puts the fields of a wrapped object among these, in place of any of the same name."""
        inner = Fields(value)
        self.part({name: self[name] for name in self.keys() & inner.keys() if self[name] != inner[name]})
        self.update(inner)
        self._written |= inner._written

    def left(self) -> Iterator[tuple[str, Any]]:
        """Each field that was not taken, under its name as written."""
        yield from ((self._written.get(name, name), value) for name, value in self.items())
        for part in self._parts:
            yield from part.left()

    def refuse_media(self) -> None:
        for name in MEDIA:
            if name in self and unpacked(self.pop(name)):
                raise BadSample(f"it has `{name}`, and only text can be trained on")


def as_text(value: Any) -> str:
    if isinstance(value, str | None):
        return value or ""
    if type(value) in (int, float) and value == value:
        return str(value)
    raise BadSample(f"text is expected in place of {value!r:.40}")


def unpacked(value: Any) -> Any:
    """Tables and many data sets keep lists and objects as JSON text."""
    if not (isinstance(value, str) and value.lstrip().startswith(("[", "{"))):
        return value
    try:
        inner = json.loads(value)
    except (ValueError, RecursionError):
        return value
    check_plain(inner)
    return inner


def check_plain(value: Any, depth: int = 0) -> None:
    if isinstance(value, str) and not value.isascii() and _SURROGATE.search(value):
        raise BadSample("it holds bytes that are not valid text; save the file as UTF-8")
    if isinstance(value, dict | list):
        if depth >= MAX_NESTING:
            raise BadSample(TOO_DEEP)
        for item in (*value, *value.values()) if isinstance(value, dict) else value:
            if not isinstance(item, int):
                check_plain(item, depth + 1)


def worth_naming(fields: Iterable[tuple[str, Any]], texts: Iterable[str] = ()) -> Iterator[str]:
    """The unread fields with text, turns, a weight or a setting, unless they only repeat these `texts`."""
    read = {text.strip() for text in texts} | {""}
    for written, value in fields:
        name = field_name(written)
        is_setting = name in _SETTINGS or _WEIGHT.fullmatch(name) or (name == "label" and value is False)
        if isinstance(value, str) and value.strip() in read:
            continue
        is_medium = _MEDIA_NAME.fullmatch(name) and isinstance(value, str | list | dict)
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
