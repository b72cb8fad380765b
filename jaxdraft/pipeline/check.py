"""Whether the disk can hold a run, as far as that can be known before the target has written its replies.

One real step on made-up rows, which tries the devices, their collectives, the kernel and the memory.

What `plan` and `run` refuse before the long work: a late stage's mistake should not wait for hours.
"""

import dataclasses
import functools
import itertools
import math
import shutil
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array

from jaxdraft import console, hub, timing
from jaxdraft.backends import backend_for
from jaxdraft.backends.checks import check_features
from jaxdraft.config.commands import ConversationSettings, PlanSettings, PrepareSettings, RunSettings
from jaxdraft.config.training import TrainSettings
from jaxdraft.data.batches import Row, row_layout
from jaxdraft.data.dataset import FeatureInfo, Sample, SampleIndex, SampleSet, Skips
from jaxdraft.devices.hosts import free_device_bytes, start_devices
from jaxdraft.drafters.families import family_of
from jaxdraft.drafters.objective import freeze
from jaxdraft.errors import BadSample, UserError
from jaxdraft.export.save import earlier_export, require_same_target
from jaxdraft.jobs.extract import is_whole
from jaxdraft.models.generation_config import with_generation_config
from jaxdraft.models.target import read_target_config, require_built_in
from jaxdraft.models.teacher import read_target_head
from jaxdraft.ops.losses import parse_loss
from jaxdraft.pipeline.folders import check_fixed_settings
from jaxdraft.pipeline.stages import Staged, Staging
from jaxdraft.pipeline.worker import call_in_worker
from jaxdraft.runs.folder import DRAFTER, ROTATIONS, RUN
from jaxdraft.runs.history import repair_manifest
from jaxdraft.runs.logs import require_loggers
from jaxdraft.sharding import AXIS
from jaxdraft.storage.inputs import open_features
from jaxdraft.storage.prepared import open_prepared
from jaxdraft.storage.store import size_in_store
from jaxdraft.text.chat import open_chat
from jaxdraft.text.corpus import join_corpora, open_corpora, open_corpus
from jaxdraft.text.records import Conversation
from jaxdraft.text.transcript import Transcript, read_prompts
from jaxdraft.train import memory
from jaxdraft.train.bst import check_base
from jaxdraft.train.memory import GIB
from jaxdraft.train.spec import RunPlan, drafter_kernel, resolve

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


# A step's memory does not depend on how many tokens of its rows are used, and its time does.
_USED_TOKENS = 256


def try_step(settings: TrainSettings) -> None:
    """With the run's drafter, optimizer and longest rows. It reads no data, and writes nothing."""
    mesh, target = start_devices(settings), read_target_config(settings.target)
    plan = resolve(settings, target, None, settings.save_path, mesh.size, Skips(0))
    try:
        gradient_norm = _step(plan, mesh)
    except jax.errors.JaxRuntimeError as error:
        raise UserError(console.Lines(*str(error).splitlines())) from error
    if not math.isfinite(gradient_norm):
        raise UserError("Its gradient is not finite. `jaxdraft gpu-check` tests the GPUs and the kernels.")


def _step(plan: RunPlan[TrainSettings], mesh: Mesh) -> float:
    settings, config, info = plan.settings, plan.config, plan.info
    length, ends = settings.all_stages[-1].total_seq_len, read_target_head(settings.target)
    step = plan.step(mesh, drafter_kernel(settings, config, length))
    compiled = memory.compile_or_refuse(step, length, info, free_device_bytes(), settings.chunk_size is None)
    step, (begin, accumulate, apply) = compiled.step, compiled.programs
    if plan.pretrained:
        weights = dict(plan.pretrained.weights)
    else:
        draft_ids = np.arange(config.draft_vocab_size)
        weights = family_of(config).new_weights(config, ends, draft_ids, settings.seed, settings.init)
    frozen = freeze(weights, set(step.roles), ends, info.last_state_normed, step.dtype, mesh)
    state, rows = step.start(weights), _made_up_rows(length, info, config.vocab_size, mesh)
    copy, sums = begin(state.weights)
    numbers, by_step = np.arange(mesh.size, dtype=np.int32), np.ones(step.objective.steps, np.float32)
    sums, _ = accumulate(sums, copy, frozen, rows, numbers, by_step)
    del copy
    return float(apply(state, sums, np.float32(0))[1].gradient_norm)


def _made_up_rows(length: int, info: FeatureInfo, vocab_size: int, mesh: Mesh) -> Row[Array]:
    """For each device, one supervised sample and then padding."""
    layout = row_layout(length * mesh.size, info)

    def rows() -> Row[Array]:
        positions = jnp.arange(length * mesh.size) % length
        used, key = positions < _USED_TOKENS, jax.random.key(0)
        states = (jax.random.normal(key, *part) for part in (layout.aux_states, layout.last_state))
        return Row(positions % vocab_size, used, positions * used, used.astype(jnp.int32), *states)

    return jax.jit(rows, out_shardings=NamedSharding(mesh, PartitionSpec(AXIS)))()


def check(settings: RunSettings | PlanSettings, plan: RunPlan) -> None:
    """All that the settings show. Making the `plan` has checked the drafter, and any pretrained one."""
    if settings.loss_fn:
        parse_loss(settings.loss_fn)
    check_base(settings)
    require_loggers(settings.logger)
    plan.config.require_exportable(settings.format)
    backend = backend_for(settings, plan.config.boundaries)
    backend.check(with_generation_config(settings, settings.target), plan.target)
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
    # A rotation gives this one a default of its own.
    unset = () if settings.max_validation_tokens else ("max_validation_tokens",)
    check_fixed_settings(training, training.save_path, but=unset)
    plan = resolve(training, staging.target, None, training.save_path, 1, Skips(0))
    check(settings, plan)
    if not settings.stop_after:
        earlier_export(settings.save_path / DRAFTER)
        require_same_target(settings.save_path / DRAFTER, settings.target)
    lacking = any(each.prepared and not is_whole(each.features) for each in staging.inputs)
    if lacking and not RUN.holds(training.save_path) and settings.stop_after != "prepare":
        _check_given_features(staging)
        if not (settings.save_path / ROTATIONS).exists():  # Its stores have taken their room already.
            check_disk(staging, plan)
        if settings.stop_after != "extract":  # Training may be meant for another host.
            _try_devices(settings, training)


def _check_prompts(settings: RunSettings | PlanSettings, prompts: str) -> None:
    open_corpus(prompts).require_records()
    if not hub.is_at_hand(settings.target):  # `plan` needs no more than the shape that is bundled.
        return
    try:
        require_built_in(settings.target)
    except UserError as error:
        advice = "Leave it out. Then serve the drafter, and run `jaxdraft eval --prompts --vllm-endpoint`."
        raise UserError(
            console.Lines("--prompts needs the built-in target.", advice, console.message_of(error))
        ) from None
    chat = open_chat(settings.target, settings.as_settings(ConversationSettings))
    list(read_prompts(prompts, chat, Skips(settings.max_bad_share)))


def _check_given_features(staging: Staging) -> None:
    for each in staging.inputs:
        if not each.prepared:
            features = open_features(each.features, staging.boundaries, Skips(staging.settings.max_bad_share))
            check_features(
                features, staging.target, read_target_head(staging.settings.target), name=each.given.name
            )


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
