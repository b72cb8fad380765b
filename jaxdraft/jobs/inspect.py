"""`jaxdraft inspect`: any input as the trainer sees it, with its supervised text marked."""

import json
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from rich.console import Console
from rich.text import Text

from jaxdraft import console
from jaxdraft.config.commands import InspectSettings
from jaxdraft.data.dataset import Dataset, Sample, Skips
from jaxdraft.errors import UserError
from jaxdraft.storage.inputs import kind_of, open_features
from jaxdraft.storage.prepared import open_prepared
from jaxdraft.text.chat import Chat, load_tokenizer, open_chat
from jaxdraft.text.corpus import open_corpus
from jaxdraft.text.records import Conversation
from jaxdraft.text.transcript import Transcript

Samples = Iterator[tuple[str, Sample]]


def inspect(settings: InspectSettings) -> tuple[Samples, Any]:
    """Each sample with its place, as it is read, and the tokenizer that shows it as text, if there is one."""
    path, skips = Path(settings.data_path).expanduser(), Skips(settings.max_bad_share)
    recorded = None
    if (kind := kind_of(path)) == "prepared":
        prepared = open_prepared(path)
        samples, recorded = _stored(prepared, settings, skips), prepared.target
    elif kind == "features":
        features = open_features(path, None, skips)
        samples, recorded = _stored(features, settings, skips), features.info.target
    else:
        samples = _conversations(settings, skips)
    return samples, None if settings.json else _tokenizer(settings, recorded)


def show(settings: InspectSettings) -> None:
    samples, tokenizer = inspect(settings)
    output = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    for place, sample in samples:
        if settings.json:
            ids, mask = sample.token_ids.tolist(), sample.loss_mask.astype(int).tolist()
            print(json.dumps({"token_ids": ids, "loss_mask": mask}))
        else:
            sizes = f"{len(sample.token_ids):,} tokens, {int(sample.loss_mask.sum()):,} ⟦supervised⟧"
            output.print(f"{console.printable(place)}: {sizes}", style="bold")
            output.print(_marked(sample, tokenizer), end="\n\n")


def _tokenizer(settings: InspectSettings, recorded: str | None) -> Any:
    """Token ids can be shown without one."""
    if target := settings.target or recorded:
        try:
            return load_tokenizer(target, settings.trust_remote_code)
        except UserError as error:
            console.warn(f"token ids cannot be shown as text. {error}")
    return None


def _stored(samples: Dataset, settings: InspectSettings, skips: Skips) -> Samples:
    total = len(samples)
    unreadable = len(skips)
    for number in range(total)[: settings.max_samples]:
        with skips.catching(place := samples.place(number)):
            yield place, samples.sample(number)
    skips.report(total + unreadable)


def _conversations(settings: InspectSettings, skips: Skips) -> Samples:
    @cache
    def chat() -> Chat:
        if settings.target is None:
            raise UserError(f"{settings.data_path} holds text, which needs a tokenizer. Give --target.")
        return open_chat(settings.target, settings)

    corpus = open_corpus(settings.data_path, settings.subset, settings.split)
    for place, entry in corpus.usable(skips, settings.max_samples):
        with skips.catching(place):
            yield from _samples_of(place, entry, chat)


def _samples_of(place: str, entry: Conversation | Sample, chat: Callable[[], Chat]) -> Samples:
    if isinstance(entry, Sample):
        yield place, entry
        return
    transcript = Transcript(chat(), entry)
    unanswered = transcript.advance() is not None
    samples = [*transcript.samples, transcript.growing()] if unanswered else transcript.samples
    for number, sample in enumerate(samples, 1):
        ordinal = f", sample {number}" if len(samples) > 1 else ""
        remark = (
            " (`prepare` has the target go on from its end)" if unanswered and sample is samples[-1] else ""
        )
        yield place + ordinal + remark, sample


def _marked(sample: Sample, tokenizer: Any) -> Text:
    text = Text()
    edges = np.flatnonzero(np.diff(sample.loss_mask)) + 1
    for ids, mask in zip(np.split(sample.token_ids, edges), np.split(sample.loss_mask, edges), strict=True):
        known = tokenizer is not None and ids.max(initial=0) < len(tokenizer) and ids.min(initial=0) >= 0
        piece = tokenizer.decode(ids.tolist()) if known else " ".join(map(str, ids))
        piece = console.Lines(*piece.split("\n"))
        text.append(*((f"⟦{piece}⟧", "green") if mask.any() else (piece,)))
    return text
