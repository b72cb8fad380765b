"""What prepared data is made from. A folder records this, and a rerun must bring the same."""

import hashlib
import json
from collections.abc import Iterable
from typing import Any

from jaxdraft import files, hub
from jaxdraft.config.prepare import PrepareSettings
from jaxdraft.config.sampling import GREEDY
from jaxdraft.data.example import Sample
from jaxdraft.data.text.chat import Chat
from jaxdraft.data.text.corpus import Corpus

_SETTINGS = ("max_samples", "regenerate", "missing_replies", "max_new_tokens", "seed")
_SINCE_VERSION_2 = {"subset", "split", "tokenizer_class", "tokenizer_vocabulary_digest"}
# Tokenizers of one vocabulary can differ in how they split these.
_PROBE = "It's 1234567.89, WE'LL see:\n\n\t  naïve  camelCase_name(x)=>{} 潮汐表 Прилив 🌊"


def input_origin(settings: PrepareSettings, corpus: Corpus, input_digest: str) -> dict[str, Any]:
    template = settings.read_chat_template()
    return {
        "target": hub.full_name(settings.target),
        "subset": corpus.subset,
        "split": corpus.split,
        "input_digest": input_digest,
        "chat_template": template and _digest(template),
        "chat_template_kwargs": json.dumps(settings.template_options(), sort_keys=True),
        **vars(settings.sampling),
    } | {name: getattr(settings, name) for name in _SETTINGS}


def chat_origin(chat: Chat) -> dict[str, Any]:
    """Input that is already tokenized does not depend on this."""
    tokenizer = chat.tokenizer
    vocabulary = sorted((number, str(token)) for token, number in tokenizer.get_vocab().items())
    ends = [tokenizer.bos_token_id, tokenizer.eos_token_id]
    return {
        "chat_template_digest": _digest(chat.source),
        "tokenizer_class": type(tokenizer).__name__,
        "tokenizer_vocabulary_digest": _digest(json.dumps([vocabulary, ends, chat.encode(_PROBE)])),
    }


def changes(recorded: dict[str, Any], origin: dict[str, Any]) -> list[str]:
    """A target may have moved; its weights and the digests tell whether it is still the same."""
    known = {key: value for key, value in origin.items() if key in recorded or key not in _SINCE_VERSION_2}
    targets = recorded["target"], known.pop("target")
    is_same = hub.same_model(*targets, recorded.get(hub.FINGERPRINT, ""))
    other = [] if is_same else [f"its target was {hub.other_model(*targets)}"]
    # A folder that records no truncations was made with none.
    return other + files.differences(vars(GREEDY) | recorded, known)


def split_otherwise(chat: Chat, samples: Iterable[Sample]) -> bool:
    """Whether another tokenizer made these samples: one has a first prompt in other tokens than `chat`'s."""
    for sample in samples:
        stored = sample.token_ids[: sample.loss_mask.argmax()].tolist()
        if max(stored, default=0) >= len(chat.tokenizer):
            return True
        text = chat.tokenizer.decode(stored)
        if (ids := chat.encode(text)) != stored and chat.tokenizer.decode(ids) == text:
            return True
    return False


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]
