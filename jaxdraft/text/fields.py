"""How large an input may be, so that a wrong one is refused before it takes all memory or time.

A record's fields: their spellings, their values, and which of them nobody has read.

Takes an API's request and response out of what a log or a batch file wraps them in.

Joins a batch's requests to its results, which are in other files and in any order.
"""

import functools
import json
import re
import sqlite3
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from typing import IO, Any

from jaxdraft.errors import BadSample, UserError

MAX_RECORD = 2**24  # characters
MAX_EXPANSION = 500  # unpacked bytes for each packed one, beyond the first _FREE_BYTES
_FREE_BYTES = 2**21
MAX_TURNS = 2**13  # with the tool calls
# Each reply's prompt is rendered from all turns before it, so a chat's cost grows with its square.
MAX_RENDERED = 2**29  # a chat's characters, times its supervised replies
TURN_COST = 1000  # A turn or a tool takes a template as long as so many characters.
MAX_REPEATED = 2**23  # tokens in a chat's samples before its last
FEWER_REPLIES = 'split it, or give some of its replies "weight": 0'


def check_turns(count: int) -> None:
    if count > MAX_TURNS:
        raise BadSample(f"it has more than {MAX_TURNS:,} turns and tool calls, which is the limit; split it")


def check_expansion(name: str, unpacked: int, packed: int) -> None:
    if unpacked > max(_FREE_BYTES, MAX_EXPANSION * packed):
        raise UserError(
            f"{name} unpacks to more than {MAX_EXPANSION} times its size, which is the limit. "
            "If it really holds conversations, save it uncompressed."
        )


def too_long(name: str, place: str) -> UserError:
    return UserError(
        f"{name}, {place}: a record is longer than {MAX_RECORD:,} characters, which is the limit. "
        "Write one conversation a line, as JSON Lines."
    )


def bounded_lines(text: IO[str], name: str) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(iter(lambda: text.readline(MAX_RECORD + 2), ""), 1):
        if len(line) > MAX_RECORD + 1:
            raise too_long(name, f"line {number}")
        yield number, line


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


_REQUESTS = ("request", "request_body", "body", "params", "model_input")
_RESPONSES = ("response", "response_body", "resp", "result", "model_output", "output", "completion")
_OWN = ("choices", "usage", "prompt_token_ids")
_NEVER_REQUESTS = MAIN_FIELDS - {*_REQUESTS, "input"} | {*_RESPONSES, "rejected"}
_STREAMED = "its response is a stream of chunks; log the whole response"
# Anthropic counts what was cached apart from the rest.
_INPUT_COUNTS = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")


@dataclass
class Log:
    """What a record tells of an exchange with a server. For a chat, that is nothing."""

    is_request: bool = False  # whether the record calls its turns that
    messages: list[Any] | None = None  # of an API's response; a failed request has an empty list
    prompt_length: int = 0
    prompt_ids: Any = None
    reply_ids: Any = None


def read_log(fields: Fields) -> Log:
    """Puts the request's fields among the record's own, and takes out the response."""
    log = Log(_unwrap_request(fields))
    # A response's fields may lie among the request's.
    own = {name: unpacked(fields[name]) for name in _OWN if name in fields}
    _note_tokens(own, log)
    for name in ("choices", *_RESPONSES):
        if name in fields:
            log.messages = _messages(own if name == "choices" else unpacked(fields[name]), fields, log)
            if log.messages is not None:
                del fields[name]
                break
    return log


def _unwrap_request(fields: Fields) -> bool:
    is_request = False
    while name := next((name for name in _wrappers(fields) if _is_request(name, fields)), None):
        fields.absorb(unpacked(fields.pop(name)))
        is_request |= name in _REQUESTS
    if isinstance(extra := unpacked(fields.get("extra_body")), dict):
        del fields["extra_body"]
        fields.absorb(extra)
    if "model" in fields and "input" in fields:
        fields.take("user")  # To the Responses API, it is who asked.
    return is_request


def _wrappers(fields: Fields) -> list[str]:
    """The fields that may hold the request. Beside a request, `user` is who asked."""
    main = MAIN_FIELDS.intersection(fields) - {"user"}
    return [] if len(main) > 1 else [name for name in main or fields if name not in _NEVER_REQUESTS]


def _is_request(name: str, fields: Fields) -> bool:
    inner = unpacked(fields[name])
    # Any other field, such as a prompt, may well be JSON text with an `input` of its own.
    marks = {"messages", "input", "prompt", "body"} if name in _REQUESTS else {"messages"}
    return isinstance(inner, dict) and not marks.isdisjoint(map(field_name, inner))


def _messages(response: Any, fields: Fields, log: Log) -> list[Any] | None:
    """None if this is no API's response. The shapes are strict, since a reply's own text may be JSON."""
    match response:
        case {"choices": [{"message": dict(message)} as choice, *others]}:
            messages = [{"role": "assistant"} | message]
            _note_choice(choice, others, fields, log)
        case {"choices": [{"text": str(text), "finish_reason": _} as choice, *others]}:
            messages = [{"role": "assistant", "content": text}]
            _note_choice(choice, others, fields, log)
        case {"type": "message", "role": "assistant"}:
            messages = [response]
        case {"message": {"role": "assistant"} as message, "done": True}:  # Ollama's
            messages, fields["finish_reason"] = [message], response.get("done_reason")
        case {"object": "response", "output": [_, *_] as items}:
            messages, fields["finish_reason"] = items, response.get("status")
        case {"type": "succeeded", "message": inner} | {"status_code": 200, "body": inner}:
            return _messages(unpacked(inner), fields, log)
        case {"error": {"message": _}} | {"type": "errored" | "canceled" | "expired"} | {"object": "error"}:
            messages, fields["error"] = [], response
        case {"status_code": int(), "body": _}:
            messages, fields["error"] = [], response
        case {"body": dict(inner)}:
            return _messages(inner, fields, log)
        case {"choices": [{"delta": dict()}, *_]} | [{"choices": [{"delta": dict()}, *_]}, *_]:
            raise BadSample(_STREAMED)
        case str() if response.startswith(('data: {"id"', "event: message_start", "event: response.")):
            raise BadSample(_STREAMED)
        case _:
            return None
    _note_tokens(response, log)
    return messages


def _note_choice(choice: dict[str, Any], others: list[Any], fields: Fields, log: Log) -> None:
    fields.update({name: choice[name] for name in ENDINGS if choice.get(name)})
    if choice.get("finish_reason", "") is None:
        fields["finish_reason"] = "unknown"  # A stream that broke off has none.
    fields.part({"choices after the first": others})
    log.reply_ids = choice.get("token_ids")
    _note_tokens(choice, log)


def _note_tokens(response: dict[str, Any], log: Log) -> None:
    log.prompt_ids = response.get("prompt_token_ids") or log.prompt_ids
    if isinstance(log.prompt_ids, list):
        log.prompt_length = len(log.prompt_ids)
    elif isinstance(usage := response.get("usage"), dict):
        counts = map(usage.get, ("prompt_tokens",) if "prompt_tokens" in usage else _INPUT_COUNTS)
        log.prompt_length = sum(count for count in counts if type(count) is int)


_REQUEST, _RESULT = {"body", "params"}, {"response", "result", "error"}


def _side(record: Any) -> str | None:
    if not (isinstance(record, dict) and isinstance(record.get("custom_id"), str | int)):
        return None
    present = {key for key, value in record.items() if value}
    match bool(present & (_REQUEST | MAIN_FIELDS)), bool(present & _RESULT):
        case True, False:
            return "request"
        case False, True:
            return "result"
    return None


class Batches(ExitStack):
    """`records` goes through the whole corpus. It is called only once a record of a batch turns up."""

    def __init__(self, records: Callable[[], Iterable[Any]]) -> None:
        super().__init__()
        self._records = records

    def is_joined_elsewhere(self, record: Any) -> bool:
        """Whether this is a result, and its request is there to take it."""
        return _side(record) == "result" and bool(self._find(record, "request"))

    def joined(self, record: Any) -> Any:
        """A request with its result, if there is one. Any other record as it is."""
        if _side(record) != "request" or not (results := self._find(record, "result")):
            return record
        if len(results) > 1 or len(self._find(record, "request")) > 1:
            raise BadSample("its custom_id is not unique, so its result is unknown; give one batch at a time")
        return record | json.loads(results[0])

    def _find(self, record: dict[str, Any], side: str) -> list[str]:
        query = "SELECT result FROM sides WHERE id = ? AND side = ? LIMIT 2"
        return [result for (result,) in self._table.execute(query, (ascii(record["custom_id"]), side))]

    @cached_property
    def _table(self) -> sqlite3.Connection:
        table = sqlite3.connect("")  # A temporary file, so memory does not grow with the batch.
        self.callback(table.close)
        table.execute("CREATE TABLE sides (id, side, result)")
        for record in self._records():
            if side := _side(record):
                result = json.dumps({key: record[key] for key in _RESULT & record.keys()}, default=str)
                table.execute(
                    "INSERT INTO sides VALUES (?, ?, ?)", (ascii(record["custom_id"]), side, result)
                )
        table.execute("CREATE INDEX by_id ON sides (id, side)")
        return table
