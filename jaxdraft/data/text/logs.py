"""Takes an API's request and response out of what a log or a batch file wraps them in."""

from dataclasses import dataclass
from typing import Any

from jaxdraft.data.text.fields import ENDINGS, MAIN_FIELDS, Fields, field_name, unpacked
from jaxdraft.errors import BadSample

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
