"""A record's fields: their spellings, their values, and which of them nobody has read."""

import functools
import json
import re
from collections.abc import Iterator
from typing import Any

from jaxdraft.errors import BadSample

MAX_NESTING = 64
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
            raise BadSample(f"it is nested more than {MAX_NESTING} deep")
        for item in (*value, *value.values()) if isinstance(value, dict) else value:
            if not isinstance(item, int):
                check_plain(item, depth + 1)
