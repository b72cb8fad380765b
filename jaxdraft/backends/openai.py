"""Replies from any OpenAI-compatible server. Prompts travel as token ids, so no server's template applies."""

import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from functools import cached_property
from typing import Any, Self

import jinja2
import numpy as np

from jaxdraft import console
from jaxdraft.backends.base import Backend, OnRefusal
from jaxdraft.backends.client import Failure, Pool, Server, ServerError
from jaxdraft.backends.command import with_replies_command
from jaxdraft.backends.connector import Choice, HiddenStatesConnector
from jaxdraft.config.fields import flag
from jaxdraft.config.target import GREEDY, PENALTIES, GenerationSettings, Sampling
from jaxdraft.decode.generation import Reply
from jaxdraft.errors import BadSample
from jaxdraft.hub import same_model
from jaxdraft.models.architecture import TargetConfig
from jaxdraft.text.chat import Chat
from jaxdraft.text.prepare import Prompts

# vLLM and SGLang take whatever a request leaves out from the model's generation_config.json, and drop text.
_EXTENSIONS: dict[str, Any] = {
    "return_token_ids": True,
    "skip_special_tokens": False,
    "spaces_between_special_tokens": False,
    "top_k": -1,
    "min_p": 0.0,
    **PENALTIES,
}
_TRIVIAL_PROMPT = [0, 1, 2]
_PROBE_TEXT = "the quick brown fox jumps over the lazy dog"


class OpenAIBackend(Backend):
    """The servers of --vllm-endpoint. Hidden states are no part of the protocol: a subclass adds them."""

    holds_gpus = True

    @cached_property
    def server(self) -> Server:
        return Server.from_settings(self.settings, self.settings.target)

    def flags(self) -> list[str]:
        return [flag("vllm_endpoint"), *(each.address for each in self.server.with_peers)]

    def generate(
        self, settings: GenerationSettings, chat: Chat, prompts: Prompts, on_refusal: OnRefusal
    ) -> Iterator[Reply]:
        reader, admitted = _Reader(self.config, chat.tokenizer), list[Server]()

        def admit(server: Server) -> Completer:
            completer = stack.enter_context(self._completer(server, settings))
            _require_same_model(admitted[0] if admitted else server, server)
            _require_same_tokens(server, chat.tokenizer)
            admitted.append(server)
            return completer

        with ExitStack() as stack:
            results = Pool(self._running_server(), admit).map(
                lambda complete, item: complete(item[0], item[1], reader.check),
                prompts,
                lambda item: self._share_of_memory(len(item[1]) + settings.max_new_tokens),
            )
            for (key, prompt), choice in results:
                if isinstance(choice, BadSample):
                    on_refusal(key, choice)
                    yield Reply(key, np.zeros(0, np.int32), finished=False)
                else:
                    yield self._with_states(reader.reply(key, choice), len(prompt), choice)

    def _running_server(self) -> Server:
        return self.server

    def _completer(self, server: Server, settings: GenerationSettings) -> "Completer":
        return Completer(server, settings.max_new_tokens, settings.sampling, self.settings.seed)

    def _share_of_memory(self, tokens: int) -> float:
        """What a reply in flight takes of this host's memory."""
        return 0.0

    def _with_states(self, reply: Reply, prompt_tokens: int, choice: Choice) -> Reply:
        return reply


class Completer:
    """Asks for one completion a call, from any thread. Leaving it deletes what the server left behind."""

    def __init__(
        self,
        server: Server,
        max_new_tokens: int,
        sampling: Sampling,
        seed: int,
        extensions: dict[str, Any] | None = None,
    ) -> None:
        """`extensions` are more fields for each request, which a server need not know."""
        self._server, self._max_new_tokens, self._seed = server, max_new_tokens, seed
        self._sampling = sampling
        self._extensions = _EXTENSIONS | (extensions or {})
        self.connector = HiddenStatesConnector(server)

    def __enter__(self) -> Self:
        kind = ServerError
        for extensions in (self._extensions, {}):
            self._extensions = extensions
            try:
                self._server.retry(lambda: self._attempt(_TRIVIAL_PROMPT, 1, 0))
            except BadSample as refusal:
                cause = f"{self._server.address} must complete a prompt of token ids, but {refusal}."
                if not extensions:
                    self._blame_the_sampling(refusal)
            except ServerError as error:
                cause, kind = str(error), type(error)
                break
            else:
                return self
        raise kind(with_replies_command(f"{cause} A server is started like this:", self._server.target))

    def _blame_the_sampling(self, refusal: BadSample) -> None:
        """Raises if the server takes the same request when it is greedy."""
        if self._sampling.greedy:
            return
        with suppress(BadSample):
            self._server.retry(lambda: self._attempt(_TRIVIAL_PROMPT, 1, 0, GREEDY))
            raise ServerError(
                f"{self._server.address} cannot sample with {self._sampling.text()}: {refusal}."
            )

    def __exit__(self, *error: object) -> None:
        self.connector.close()

    def __call__(
        self, number: int, prompt: Sequence[int], check: Callable[[Choice], Choice] = lambda choice: choice
    ) -> Choice:
        """The server's completion, once it passes `check`. A sampled one depends on `number`."""
        token_ids = np.asarray(prompt, np.int64)
        seed = zlib.crc32(f"{self._seed} {number}".encode() + token_ids.tobytes()) >> 1

        def ask(max_tokens: int) -> Choice:
            return self._server.retry(
                lambda: check(self._attempt(token_ids.tolist(), max_tokens, seed)),
                trivial=lambda: self._attempt(_TRIVIAL_PROMPT, 1, 0),
            )

        try:
            return ask(self._most_tokens(len(token_ids), self._server.context))
        except BadSample as refusal:
            # A server may list no context, or have less than it lists. SGLang counts spare tokens as input.
            if not (context := re.search(r"context length is (\d+)", str(refusal))):
                raise
            counted = re.search(r"(\d+) tokens from the input", str(refusal))
            return ask(self._most_tokens(int(counted[1]) if counted else len(token_ids), int(context[1])))

    def tokens_in(self, choice: Choice) -> int:
        if not isinstance(choice.get("token_ids"), list):
            raise ServerError(f"{self._server.address} returns no token ids, so they cannot be counted.")
        return len(choice["token_ids"])

    def _most_tokens(self, prompt_tokens: int, context: int | None) -> int:
        """A sample must leave room for one more token, or the server would not extract it."""
        if context is None:
            return self._max_new_tokens
        if (room := context - prompt_tokens - 1) < 1:
            raise BadSample(f"its {prompt_tokens:,} tokens fill the server's context of {context:,}")
        return min(self._max_new_tokens, room)

    def _attempt(
        self, prompt: list[int], max_tokens: int, seed: int, sampling: Sampling | None = None
    ) -> Choice:
        sampling = sampling or self._sampling
        plain = {"max_tokens": max_tokens, "seed": seed, "temperature": sampling.temperature, "top_p": 1.0}
        # A truncation or a penalty that is in use is never left out to suit the server.
        choice = self._complete(prompt, plain | self._extensions | sampling.truncations | sampling.penalties)
        if (reason := choice.get("finish_reason")) not in ("stop", "eos", "length"):
            raise Failure(f"ended a reply for the reason {reason!r}", sample_suspected=True)
        return choice

    def _complete(self, prompt: list[int], fields: dict[str, Any]) -> Choice:
        return self.connector.complete(prompt, fields, keep=False)[0]


def _require_same_tokens(server: Server, tokenizer: Any) -> None:
    """Spaces do not count, since versions of one tokenizer differ in those."""
    read = server.detokenize(tokenizer.encode(_PROBE_TEXT, add_special_tokens=False))
    if read is not None and "".join(read.lower().split()) != "".join(_PROBE_TEXT.split()):
        raise ServerError(
            f"The server at {server.address} does not serve {server.target}: it reads the tokens for "
            f"{_PROBE_TEXT!r} as {read[:80]!r}. Serve the target, or give the served model as --target."
        )


def _require_same_model(first: Server, other: Server) -> None:
    """Replies prove nothing, since rounding changes them. So this goes by what each server says it loaded."""
    loaded = [str(each.model.get("root") or each.model["id"]) for each in (first, other)]
    named = all(same_model(str(each.model["id"]), each.target) for each in (first, other))
    if not (named or same_model(*loaded) or all(same_model(name, first.target) for name in loaded)):
        raise ServerError(
            f"The server at {first.address} serves {loaded[0]}, and the one at {other.address} {loaded[1]}. "
            f"If both are the target, start them with --served-model-name {first.target}."
        )


class _Reader:
    """Turns a server's choice into the tokens that the target wrote, its end token included."""

    def __init__(self, config: TargetConfig, tokenizer: Any) -> None:
        self._tokenizer, self._vocab_size = tokenizer, config.vocab_size
        self._end_tokens = [t for t in (tokenizer.eos_token_id, *config.eos_token_ids) if t is not None]
        self._warned = False

    def check(self, choice: Choice) -> Choice:
        token_ids = choice.get("token_ids")
        if token_ids is None:
            if not isinstance(choice.get("text"), str):
                raise Failure("answered with neither token ids nor text")
        elif not (isinstance(token_ids, list) and all(map(self._is_token, token_ids))):
            raise Failure("answered with token ids that the target does not have", sample_suspected=True)
        return choice

    def reply(self, key: Any, choice: Choice) -> Reply:
        """Call it from the thread that owns the tokenizer."""
        if (token_ids := choice.get("token_ids")) is None:
            token_ids = self._tokenize(choice["text"])
        stopped = choice["finish_reason"] != "length"
        # vLLM and SGLang name the token that ended the reply, each in its own field.
        named = [
            choice[field] for field in ("stop_reason", "matched_stop") if self._is_token(choice.get(field))
        ]
        has_end = bool(token_ids) and token_ids[-1] in (*named, *self._end_tokens)
        if stopped and not has_end:
            token_ids = [*token_ids, *(named or self._end_of_turn)[:1]]
        return Reply(key, np.array(token_ids, np.int32), finished=stopped or has_end)

    def _is_token(self, value: object) -> bool:
        return type(value) is int and 0 <= value < self._vocab_size

    def _tokenize(self, text: str) -> list[int]:
        if not self._warned:
            self._warned = True
            console.warn("the server returns no token ids, so its text is tokenized; a few tokens may differ")
        return self._tokenizer.encode(text, add_special_tokens=False)

    @cached_property
    def _end_of_turn(self) -> list[int]:
        """The end tokens, led by the one that closes a reply in the template, which may not be eos_token."""
        turns = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "REPLY"}]
        try:
            closing = self._tokenizer.apply_chat_template(turns, tokenize=False).rpartition("REPLY")[2]
        except (ValueError, jinja2.TemplateError):
            closing = ""
        written = self._tokenizer.encode(closing, add_special_tokens=False)
        return [token for token in written if token in self._end_tokens] + self._end_tokens
