"""What `plan` and `run` refuse before the long work: a late stage's mistake should not wait for hours."""

import dataclasses

import jax

from jaxdraft import console, hub, timing
from jaxdraft.config.plan import PlanSettings
from jaxdraft.config.prepare import ConversationSettings
from jaxdraft.config.run import RunSettings
from jaxdraft.config.train import TrainSettings
from jaxdraft.data.skips import Skips
from jaxdraft.data.sources import open_features
from jaxdraft.data.text.chat import open_chat
from jaxdraft.data.text.corpus import open_corpus
from jaxdraft.data.text.prompts import read_prompts
from jaxdraft.errors import UserError
from jaxdraft.features.checks import check_features
from jaxdraft.interop.export import earlier_export, require_same_target
from jaxdraft.jobs.apart import call_apart
from jaxdraft.jobs.bst import check_base
from jaxdraft.jobs.disk import check_disk
from jaxdraft.jobs.extracted import is_whole
from jaxdraft.jobs.going_on import check_fixed_settings
from jaxdraft.jobs.inputs import Staging
from jaxdraft.jobs.resolve import RunPlan, resolve
from jaxdraft.jobs.serving import check_server
from jaxdraft.jobs.trial import try_step
from jaxdraft.models.generation_config import with_generation_config
from jaxdraft.models.target import require_built_in
from jaxdraft.models.teacher import read_target_ends
from jaxdraft.ops.losses import parse_loss
from jaxdraft.runs.folder import DRAFTER, RUN, TURNS
from jaxdraft.runs.history import mend_manifest
from jaxdraft.runs.metrics import require_loggers


def check(settings: RunSettings | PlanSettings, plan: RunPlan) -> None:
    """All that the settings show. Making the `plan` has checked the drafter, and any pretrained one."""
    if settings.loss_fn:
        parse_loss(settings.loss_fn)
    check_base(settings)
    require_loggers(settings.logger)
    plan.config.require_exportable(settings.format)
    check_server(with_generation_config(settings, settings.target), plan.target, plan.config.boundaries)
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
    mend_manifest(training.save_path)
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
        if not (settings.save_path / TURNS).exists():  # Its stores have taken their room already.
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
                features, staging.target, read_target_ends(staging.settings.target), name=each.given.name
            )


def _try_devices(settings: RunSettings, training: TrainSettings) -> None:
    """A server that runs already holds the GPUs, and a CPU has no fault to find for the built-in target."""
    if not settings.server_command and (settings.vllm_endpoint or jax.default_backend() == "cpu"):
        return
    console.note("Trying one training step on made-up rows.")
    try:
        with timing.stage("compiling"):
            call_apart(try_step, training) if settings.server_command else try_step(training)
    except UserError as error:
        failure = "A trial of the training step failed, so the target was not started."
        raise UserError(console.Lines(failure, console.message_of(error))) from None
