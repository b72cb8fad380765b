"""Features for `eval --prompts` from any backend: its replies to the prompts, and then their states."""

import itertools
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from jaxdraft import console
from jaxdraft.backends.base import Backend
from jaxdraft.config.commands import EvalSettings, Storage
from jaxdraft.data.dataset import Example, Sample, Skips
from jaxdraft.errors import BadSample, UserError
from jaxdraft.jobs.extract import record_source
from jaxdraft.storage.writer import StoreWriter
from jaxdraft.text.chat import Chat
from jaxdraft.text.transcript import Prompt


def store_replies(
    backend: Backend, settings: EvalSettings, chat: Chat, prompts: list[Prompt], folder: Path
) -> list[Prompt]:
    """Returns the prompt of each sample in the new store."""
    skips, stored = Skips(settings.max_bad_share), {}
    probe = backend.probe()  # One that gives no states fails now, and not after all the replies.
    examples = _examples(backend, _replies(backend, settings, chat, prompts, skips), prompts, skips)
    if not (first := next(examples, None)):
        raise UserError("The target answered none of the prompts, for the reasons above.")
    storage: Storage = "float32" if first[1].aux_states.dtype == np.float32 else "bfloat16"
    with StoreWriter(folder, backend.info, storage) as writer:
        record_source(writer, backend, probe)
        for number, example in itertools.chain([first], examples):
            with skips.catching(prompts[number].place):
                writer.add(example)
                stored[number] = Sample(example.token_ids, example.loss_mask)
        skips.report(len(prompts))
        writer.finish(stored[number] for number in sorted(stored))
    return [prompts[number] for number in sorted(stored)]


def _replies(
    backend: Backend, settings: EvalSettings, chat: Chat, prompts: list[Prompt], skips: Skips
) -> dict[int, Sample]:
    samples, refusals = {}, dict[int, BadSample]()
    numbered = ((number, prompt.token_ids.tolist()) for number, prompt in enumerate(prompts))
    with console.progress("Generating", len(prompts)) as advance:
        for reply in backend.generate(settings, chat, numbered, refusals.__setitem__):
            prompt = prompts[reply.key]
            if len(reply.token_ids):
                token_ids = np.concatenate([prompt.token_ids, reply.token_ids])
                samples[reply.key] = Sample(token_ids, np.arange(len(token_ids)) >= len(prompt.token_ids))
            else:
                skips.add(prompt.place, refusals.get(reply.key, "it fills the target's context"))
            advance()
    return samples


def _examples(
    backend: Backend, samples: dict[int, Sample], prompts: list[Prompt], skips: Skips
) -> Iterator[tuple[int, Example]]:
    with console.progress("Extracting", len(samples)) as advance:
        for number, example in backend.hidden_states(samples.items()):
            if isinstance(example, BadSample):
                skips.add(prompts[number].place, example)
            else:
                yield number, example
            advance()
