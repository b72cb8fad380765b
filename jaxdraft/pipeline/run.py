"""`jaxdraft run`: every stage in order. Each skips the work that it finds done."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from jaxdraft import console, files, timing
from jaxdraft.backends.process import stop_leftover
from jaxdraft.config.commands import EvalSettings, ExportSettings, RunSettings
from jaxdraft.devices.hosts import claim_most_of_each_gpu
from jaxdraft.drafters.families import config_in_manifest
from jaxdraft.errors import DamagedFile
from jaxdraft.jobs.evaluate import evaluate
from jaxdraft.jobs.export import export
from jaxdraft.jobs.report import report_on
from jaxdraft.models.hf_config import require_teacher, with_generation_config
from jaxdraft.pipeline.check import check_run
from jaxdraft.pipeline.folders import FEATURES, PREPARED, continue_run
from jaxdraft.pipeline.rotation import check_rotation, rotate, rotated_data
from jaxdraft.pipeline.stages import extract_inputs, prepare_inputs, stage_inputs
from jaxdraft.report.card import Measured
from jaxdraft.runs.checkpoint import best_of, checkpoints_of
from jaxdraft.runs.folder import DRAFTER, EVALUATION, PIPELINE, ROTATIONS, RUN, TRAINING
from jaxdraft.runs.results import Facts, against_start
from jaxdraft.train.scoring import conclusion
from jaxdraft.train.trainer import train_on


@timing.job()
def run(settings: RunSettings, show: Callable[[str], None] = console.note) -> Path:
    """Returns the folder of the last stage. `show` gets the evaluation, or what a rotation asks for."""
    folder = settings.save_path
    require_teacher(settings)  # before the folder is made
    claim_most_of_each_gpu()
    settings = with_generation_config(settings, settings.target)
    with files.locked(folder):
        _claim(folder)
        timing.keep_in(folder)
        stop_leftover(folder)
        staging = stage_inputs(settings)
        stored = not settings.online and settings.stop_after != "prepare"
        greedy = settings.regenerate and settings.sampling.greedy
        if stored:
            check_rotation(staging)
        check_run(staging)

        prepare_inputs(staging, stored)
        if stored and (data := rotated_data(staging)):
            if not rotate(staging, data, greedy, show):
                return folder / ROTATIONS
        else:
            if stored:
                extract_inputs(staging)
            if settings.stop_after in ("prepare", "extract"):
                return staging.paths(stored)[0] if len(staging.inputs) == 1 else folder
            data = staging.numbered(stored) if stored else staging.opened(stored)
            train_on(continue_run(staging.training(stored), data), greedy, data)
        if said := conclusion(folder / TRAINING):
            show(said)
        if settings.stop_after == "train":
            return folder / TRAINING

        exporting = _best_export(settings, show)
        (folder / EVALUATION).unlink(missing_ok=True)
        with timing.stage("exporting", announce=True):
            export(exporting)
        report_on(folder)
        if settings.prompts:
            export(exporting, _measure(settings, show))
            report_on(folder)
        return folder / DRAFTER


def _claim(folder: Path) -> None:
    try:
        PIPELINE.claim(folder, {})
    except DamagedFile as error:
        if not any((folder / stage / files.MANIFEST).exists() for stage in (PREPARED, FEATURES, TRAINING)):
            raise
        console.warn(f"{error} It is written again.")
        PIPELINE.write(folder, {})


def _best_export(settings: RunSettings, show: Callable[[str], None]) -> ExportSettings:
    """The best checkpoint, unless flags changed the starting drafter and even that is worse than it was."""
    run = settings.save_path / TRAINING
    exporting = settings.as_settings(ExportSettings, checkpoint=run, save_path=settings.save_path / DRAFTER)
    if not (best := best_of(checkpoints := checkpoints_of(run))):
        return exporting
    verdict, facts, chosen = against_start(run, best.step), Facts.of(run), best.step
    if verdict and facts and facts.start and verdict.word == "worse":
        show(f"Every checkpoint is worse than {facts.start}, so the export is that drafter as it was.")
        boundaries = config_in_manifest(RUN.read(run)).boundaries
        return replace(exporting, checkpoint=facts.start, target_layer_ids=boundaries)
    if best != checkpoints[-1]:
        show(f"The export is {f'step {chosen:,}' if chosen else 'the start'}, which validated best.")
    return replace(exporting, step="best")


@timing.stage("evaluating", announce=True)
def _measure(settings: RunSettings, show: Callable[[str], None]) -> Measured:
    drafter = settings.save_path / DRAFTER
    console.note(f"Decoding {settings.prompts} with {drafter}.")
    # These are of the training data and its server. The prompts are decoded with the built-in target.
    unset = dict.fromkeys(("data_path", "max_samples", "subset", "split", "vllm_endpoint", "server_command"))
    unset |= dict.fromkeys(("target_python", "target_gpus"))  # Training still holds the GPUs.
    figures, text = evaluate(settings.as_settings(EvalSettings, drafter=drafter, **unset))
    show(text)
    files.write_json(settings.save_path / EVALUATION, figures | {"prompts": settings.prompts})
    method = (
        f"Measured by speculative decoding of {figures['num_prompts']} prompts from "
        f"{Path(str(settings.prompts)).name}, at {settings.sampling.text()}, "
        f"with up to {settings.max_new_tokens} new tokens."
    )
    return Measured.of(figures, method)
