"""Whether the disk can hold a run, as far as that can be known before the target has written its replies."""

import functools
import itertools
import math
import shutil
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from jaxdraft import console
from jaxdraft.config.prepare import PrepareSettings
from jaxdraft.data.example import Sample, SampleIndex, SampleSet
from jaxdraft.data.store.prepared import open_prepared
from jaxdraft.data.store.sizes import size_in_store
from jaxdraft.data.text.chat import open_chat
from jaxdraft.data.text.conversation import Conversation
from jaxdraft.data.text.corpus import join_corpora, open_corpora
from jaxdraft.data.text.transcript import Transcript
from jaxdraft.drafters.families import family_of
from jaxdraft.errors import BadSample, UserError
from jaxdraft.jobs.inputs import Staged, Staging
from jaxdraft.jobs.resolve import RunPlan
from jaxdraft.train.memory import GIB

_SAMPLED_PROMPTS = 256
_BYTES_A_WEIGHT = 4  # at the least, in a checkpoint and the export together


def check_disk(staging: Staging, plan: RunPlan) -> None:
    """Refuses only on what is certain: a checkpoint, the export, and the features of the known tokens."""
    settings, shapes = staging.settings, family_of(plan.config).weight_shapes(plan.config).values()
    free, drafter = shutil.disk_usage(settings.save_path).free, _BYTES_A_WEIGHT * sum(map(math.prod, shapes))
    budget, features = 0 if settings.online else (settings.max_store_gib or math.inf) * GIB, 0.0
    for each in staging.inputs:
        if each.prepared and not each.features.exists() and 0 < free - drafter < budget:
            features += _least_bytes(staging, each, plan, free - drafter - features)
    if drafter + features > free:
        needs = f"{console.format_bytes(features)} for features and " if features else ""
        raise UserError(
            f"The run needs at least {needs}{console.format_bytes(drafter)} for the drafter, and the disk of "
            f"{settings.save_path} has {console.format_bytes(free)} free. Choose another --save-path, "
            "--hidden-states-dtype int4, or a --max-store-gib that fits. `jaxdraft plan` sizes the whole job."
        )


def _least_bytes(staging: Staging, each: Staged, plan: RunPlan, room: float) -> float:
    """All the prompts are tokenized only if a sample of them suggests that they pass `room`."""

    def size(samples: SampleSet) -> int:
        own_last = plan.target.num_layers not in staging.boundaries
        return size_in_store(plan.info, samples, staging.settings.hidden_states_dtype, own_last).bytes

    if each.preparing is None:
        return size(open_prepared(each.given.path))
    conversations = sum(1 for _ in _conversations(each.preparing))
    stride = math.ceil(conversations / _SAMPLED_PROMPTS) or 1
    sampled = size(_Prompts.of(each.preparing, stride))
    return size(_Prompts.of(each.preparing, 1)) if stride > 1 and stride * sampled > room else sampled


def _conversations(settings: PrepareSettings) -> Iterator[Conversation]:
    corpus = join_corpora(open_corpora(settings.data_path, settings.subset, settings.split))
    entries = (entry for _, entry in itertools.islice(corpus, settings.max_samples))
    return (entry for entry in entries if isinstance(entry, Conversation))


@dataclass(frozen=True)
class _Prompts:
    """What precedes each conversation's first reply, as a `SampleSet`."""

    samples: list[Sample]
    index: SampleIndex

    @classmethod
    def of(cls, settings: PrepareSettings, stride: int) -> "_Prompts":
        chat, samples = functools.cache(lambda: open_chat(settings.target, settings)), []
        for conversation in itertools.islice(_conversations(settings), 0, None, stride):
            with suppress(BadSample):  # Preparing lists it.
                ids = Transcript(chat(), conversation, regenerate=True).advance() or []
                samples.append(Sample(np.array(ids, np.int32), np.zeros(len(ids), bool)))
        return cls(samples, SampleIndex.from_masks(sample.loss_mask for sample in samples))

    def sample(self, number: int) -> Sample:
        return self.samples[number]

    def place(self, number: int) -> str:
        return f"prompt {number + 1}"
