"""What `plan` and `run` refuse before the long work: a late stage's mistake should not wait for hours."""

import dataclasses
import functools
import itertools
import math
import shutil
from collections.abc import Iterator
from contextlib import suppress

import jax
import numpy as np

from jaxdraft import console, hub, timing
from jaxdraft.backends import backend_for
from jaxdraft.backends.checks import check_features
from jaxdraft.config.commands import ConversationSettings, PlanSettings, PrepareSettings, RunSettings
from jaxdraft.config.training import TrainSettings
from jaxdraft.data.dataset import Dataset, Sample, SampleIndex, Skips
from jaxdraft.devices.hosts import start_devices
from jaxdraft.drafters.families import family_of, require_llama_cpp
from jaxdraft.errors import BadSample, UserError
from jaxdraft.export.save import earlier_export, require_same_target
from jaxdraft.jobs.extract import is_whole
from jaxdraft.models.hf_config import with_generation_config
from jaxdraft.models.target import read_target_head, require_built_in, target_of
from jaxdraft.ops.losses import parse_loss
from jaxdraft.pipeline.folders import check_fixed_settings
from jaxdraft.pipeline.sizes import Sizes
from jaxdraft.pipeline.stages import Staged, Staging
from jaxdraft.pipeline.worker import call_in_worker
from jaxdraft.runs.checkpoint import repair_manifest
from jaxdraft.runs.folder import DRAFTER, ROTATIONS, RUN
from jaxdraft.runs.logs import require_loggers
from jaxdraft.storage.inputs import OpenInputs, open_features
from jaxdraft.storage.prepared import open_prepared
from jaxdraft.text.chat import open_chat
from jaxdraft.text.corpus import open_corpus
from jaxdraft.text.prepare import corpus_of
from jaxdraft.text.records import Conversation
from jaxdraft.text.transcript import Transcript, read_prompts
from jaxdraft.train.bst import check_base
from jaxdraft.train.memory import GIB
from jaxdraft.train.spec import RunSpec, specify_run
from jaxdraft.train.trainer import trial_step

_SAMPLED_PROMPTS = 256
_BYTES_A_WEIGHT = 4  # at the least, in a checkpoint and the export together


def check(settings: RunSettings | PlanSettings, spec: RunSpec) -> None:
    """All that the settings show. Making the `spec` has checked the drafter, and any pretrained one."""
    if settings.loss_fn:
        parse_loss(settings.loss_fn)
    check_base(spec.settings)
    require_loggers(settings.logger)
    spec.config.require_exportable(settings.format)
    require_llama_cpp(spec.settings, spec.config, spec.target, settings.format)
    backend = backend_for(settings, spec.config.boundaries)
    backend.check(with_generation_config(settings, settings.target), spec.target)
    if settings.prompts:
        _check_prompts(settings, settings.prompts)


def check_run(staging: Staging) -> None:
    """`check`, and then this host: its disk, and one real step on its devices."""
    settings, training = staging.settings, staging.training(stored=False)
    joining = settings.coordinator_address or settings.process_id is not None or settings.num_processes
    if (joining and settings.num_processes != 1) or jax.distributed.is_initialized():
        raise UserError("`run` is one process. Use --stop-after extract, then `jaxdraft train` on each host.")
    if not (settings.from_pretrained or settings.continue_from):
        training = dataclasses.replace(training, target_layer_ids=staging.boundaries)
    repair_manifest(training.save_path)
    check_fixed_settings(training, training.save_path)
    spec = specify_run(training, staging.target)
    check(settings, spec)
    if not settings.stop_after:
        earlier_export(settings.save_path / DRAFTER)
        require_same_target(settings.save_path / DRAFTER, settings.target)
    lacking = any(each.prepared and not is_whole(each.features) for each in staging.inputs)
    if lacking and not RUN.holds(training.save_path) and settings.stop_after != "prepare":
        backend_for(settings, staging.boundaries).require_runnable()
        _check_given_features(staging)
        if not (settings.save_path / ROTATIONS).exists():  # Its stores have taken their room already.
            _check_disk(staging, spec)
        if settings.stop_after != "extract":  # Training may be meant for another host.
            _try_devices(settings, training)


def try_step(settings: TrainSettings) -> None:
    """One real step on made-up rows tries the devices, their collectives, the kernel and the memory."""
    mesh = start_devices(settings)
    spec = specify_run(settings, target_of(settings))
    try:
        gradient_norm = trial_step(spec, mesh)
    except jax.errors.JaxRuntimeError as error:
        raise UserError(console.Lines(*str(error).splitlines())) from error
    if not math.isfinite(gradient_norm):
        raise UserError("Its gradient is not finite. `jaxdraft gpu-check` tests the GPUs and the kernels.")


def _check_prompts(settings: RunSettings | PlanSettings, prompts: str) -> None:
    open_corpus(prompts).require_records()
    if not hub.is_at_hand(settings.target):  # `plan` needs no more than the shape that is bundled.
        return
    try:
        require_built_in(settings.target)
    except UserError as error:
        advice = "Leave it out. Afterwards run `jaxdraft eval --prompts`, with --target-python or a server."
        raise UserError(
            console.Lines("--prompts needs the built-in target.", advice, console.message_of(error))
        ) from None
    chat = open_chat(settings.target, settings.as_settings(ConversationSettings))
    list(read_prompts(prompts, chat, Skips(settings.max_bad_share)))


def _check_given_features(staging: Staging) -> None:
    for each in staging.inputs:
        if not each.prepared:
            features = open_features(each.features, staging.boundaries, Skips(staging.settings.max_bad_share))
            head = read_target_head(staging.settings.target, features.info.head)
            check_features(features, staging.target, head, name=each.given.name)


def _check_disk(staging: Staging, spec: RunSpec) -> None:
    """Refuses only on what is certain: a checkpoint, the export, and the features of the known tokens."""
    settings, shapes = staging.settings, family_of(spec.config).weight_shapes(spec.config).values()
    free, drafter = shutil.disk_usage(settings.save_path).free, _BYTES_A_WEIGHT * sum(map(math.prod, shapes))
    budget, features = 0 if settings.online else (settings.max_store_gib or math.inf) * GIB, 0.0
    for each in staging.inputs:
        if each.prepared and not each.features.exists() and 0 < free - drafter < budget:
            features += _least_bytes(staging, each, spec, free - drafter - features)
    if drafter + features > free:
        needs = f"{console.format_bytes(features)} for features and " if features else ""
        raise UserError(
            f"The run needs at least {needs}{console.format_bytes(drafter)} for the drafter, and the disk of "
            f"{settings.save_path} has {console.format_bytes(free)} free. Choose another --save-path, "
            "--hidden-states-dtype int4, or a --max-store-gib that fits. `jaxdraft plan` sizes the whole job."
        )


def _least_bytes(staging: Staging, each: Staged, spec: RunSpec, room: float) -> float:
    """All the prompts are tokenized only if a sample of them suggests that they pass `room`."""

    def size(samples: Dataset) -> int:
        data = OpenInputs((each.given,), (samples,), samples, None, spec.info)
        return Sizes(data, spec.target, staging.settings.hidden_states_dtype).whole.bytes

    if each.preparing is None:
        return size(open_prepared(each.given.path))
    conversations = sum(1 for _ in _conversations(each.preparing))
    stride = math.ceil(conversations / _SAMPLED_PROMPTS) or 1
    sampled = size(_Prompts(each.preparing, stride))
    return size(_Prompts(each.preparing, 1)) if stride > 1 and stride * sampled > room else sampled


def _conversations(settings: PrepareSettings) -> Iterator[Conversation]:
    entries = (entry for _, entry in itertools.islice(corpus_of(settings), settings.max_samples))
    return (entry for entry in entries if isinstance(entry, Conversation))


class _Prompts(Dataset):
    """What precedes the first reply, in one conversation of every `stride`."""

    def __init__(self, settings: PrepareSettings, stride: int) -> None:
        chat = functools.cache(lambda: open_chat(settings.target, settings))
        self._samples = []
        for conversation in itertools.islice(_conversations(settings), 0, None, stride):
            with suppress(BadSample):  # Preparing lists it.
                ids = Transcript(chat(), conversation, regenerate=True).advance() or []
                self._samples.append(Sample(np.array(ids, np.int32), np.zeros(len(ids), bool)))
        self.index = SampleIndex.from_masks(sample.loss_mask for sample in self._samples)

    def sample(self, number: int) -> Sample:
        return self._samples[number]


def _try_devices(settings: RunSettings, training: TrainSettings) -> None:
    """A server that runs already holds the GPUs, and a CPU has no fault to find for the built-in target."""
    backend = backend_for(settings)
    if backend.holds_gpus or (not backend.needs_free_gpus and jax.default_backend() == "cpu"):
        return
    console.note("Trying one training step on made-up rows.")
    try:
        with timing.stage("compiling"):
            call_in_worker(try_step, training) if backend.needs_free_gpus else try_step(training)
    except UserError as error:
        failure = "A trial of the training step failed, so the target was not started."
        raise UserError(console.Lines(failure, console.message_of(error))) from None
