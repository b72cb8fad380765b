"""Whether today's rules make the samples that an earlier release stored, from the same records."""

import itertools
from collections.abc import Callable, Iterable

from jaxdraft.config.prepare import PrepareSettings
from jaxdraft.data.example import Sample
from jaxdraft.data.store.prepared_shards import Shard
from jaxdraft.data.text.chat import Chat
from jaxdraft.data.text.conversation import Conversation
from jaxdraft.data.text.corpus import Corpus, parsed
from jaxdraft.data.text.transcript import Transcript
from jaxdraft.errors import BadSample


def all_agree(
    shards: dict[int, Shard], size: int, corpus: Corpus, settings: PrepareSettings, chat: Callable[[], Chat]
) -> bool:
    """`shards` go by their numbers, and each is made of `size` records."""
    records = itertools.islice(corpus.records(), settings.max_samples)
    for number in range(max(shards, default=-1) + 1):
        entries = [parsed(record)[0] for _, record in itertools.islice(records, size)]
        if (shard := shards.get(number)) is not None and not _is_made_of(shard, entries, settings, chat):
            return False
    return True


def _is_made_of(
    shard: Shard, entries: Iterable[object], settings: PrepareSettings, chat: Callable[[], Chat]
) -> bool:
    stored, made = list(map(shard.sample, range(len(shard)))), list[Sample]()
    for entry in entries:
        if isinstance(entry, Sample):
            made.append(entry)
        elif isinstance(entry, Conversation):
            transcript = Transcript(chat(), entry, settings.regenerate, settings.missing_replies == "drop")
            made += _replayed(transcript, stored[len(made) :], chat())
    return list(map(_content, made)) == list(map(_content, stored))


def _replayed(transcript: Transcript, stored: list[Sample], chat: Chat) -> list[Sample]:
    """The stored replies stand in for the target. It refused a prompt that has none."""
    ends = {*chat.end_token_ids, *chat.tokenizer.all_special_ids}
    try:
        while (prompt := transcript.advance()) is not None:
            sample = next(iter(stored[len(transcript.samples) :]), None)
            if sample is None or not (reply := _reply_to(prompt, sample)):
                transcript.close()
                break
            transcript.answer(reply, finished=reply[-1] in ends)
    except BadSample:
        return []
    return transcript.samples


def _reply_to(prompt: list[int], sample: Sample) -> list[int]:
    ids, length = sample.token_ids.tolist(), len(prompt)
    written = sum(1 for _ in itertools.takewhile(bool, sample.loss_mask[length:]))
    return ids[length : length + written] if ids[:length] == prompt else []


def _content(sample: Sample) -> tuple[bytes, bytes]:
    return sample.token_ids.tobytes(), sample.loss_mask.tobytes()
