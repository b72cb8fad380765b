"""The settings that a run records of itself, and those that a later command takes from them."""

from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from typing import Any

import yaml

from jaxdraft import files
from jaxdraft.config.blocks import BlockLossSettings
from jaxdraft.config.optimizer import OptimizerSettings
from jaxdraft.config.step import ShortcutSettings
from jaxdraft.errors import DamagedFile

SETTINGS, TRAINING = "config.yaml", "training"

# These decide what the optimizer's state holds, so a continued run must keep them.
STATE_SETTINGS = ("train_lm_head", "optimizer", "scion_constrained")
# A run that changed one of these would not be the same run: its rows or its state would mean something else.
FIXED_SETTINGS = (
    *("seed", "total_seq_len", "batch_size", "ttt_steps", "train_data_ratio", "max_validation_tokens"),
    *STATE_SETTINGS,
)
# These change the drafter too, but a run that has steps left may go on with others.
RECIPE = (
    *("loss_fn", "ttt_step_loss_decay", "noise_std", "tokens_per_step", "rows_per_step", "stages", "dtype"),
    *(
        field.name
        for kind in (OptimizerSettings, ShortcutSettings, BlockLossSettings)
        for field in fields(kind)
    ),
)
# A continued run has a batch and a schedule of its own, and may be on other cards.
_NOT_INHERITED = (
    *("lr", "tokens_per_step", "rows_per_step", "stages", "scheduler_total_steps", "scheduler_warmup_steps"),
    *("dtype", "matmul_dtype", "reduce_dtype"),
)
_BATCH = ("tokens_per_step", "rows_per_step")
# Releases tune these in the bundled configs. A run that has begun keeps its own.
_TUNED = (
    *("rows_per_step", "lr", "muon_momentum", "epochs", "ttt_steps", "ttt_step_loss_decay", "ttt_keep"),
    *("noise_std", "total_seq_len", "train_data_ratio", "draft_vocab_size", "max_anchors"),
    *("intermediate_size", "num_attention_heads", "muon_weight_decay"),
    *("intermediate_size", "num_attention_heads", "muon_weight_decay"),
)


def recorded_settings(run: Path) -> dict[str, Any]:
    """Those of its last start, or none if the folder holds no run. Format version 1 has them only as YAML."""
    folder = _training(run)
    with suppress(DamagedFile, KeyError):
        manifest = files.unsealed(files.read_json(folder / files.MANIFEST), folder / files.MANIFEST)
        return manifest["settings"] | manifest["recipe"]
    return {name: value for name, value in _written(folder).items() if name in (*FIXED_SETTINGS, *RECIPE)}


def _training(run: Path) -> Path:
    return run / TRAINING if (run / TRAINING).is_dir() else run


def _written(folder: Path) -> dict[str, Any]:
    if not (path := folder / SETTINGS).is_file():
        return {}
    try:
        return dict(yaml.safe_load(path.read_bytes()))
    except (yaml.YAMLError, TypeError, ValueError):
        raise DamagedFile(path, "it is not the YAML that the run wrote") from None


def with_recorded(stored: dict[str, Any], given: dict[str, Any], bundled: bool) -> dict[str, Any]:
    """A flag beats a config file, which beats the run that is continued."""
    values, inherited = stored | given, {}
    base, folder = values.get("continue_from"), values.get("save_path")
    own = _recorded(folder) if base or bundled else {}
    if base:
        theirs = own or _recorded(base)
        inherited = {n: value for n, value in theirs.items() if n not in _NOT_INHERITED and value != "custom"}
        if theirs.get("lr") == 0:
            inherited["lr"] = 0
        if values.get("keep_batch"):
            kept = ("lr",) if values.keys() & set(_BATCH) else ("lr", *_BATCH)
            inherited |= {name: theirs[name] for name in kept if name in theirs}
    elif own and folder:
        with suppress(DamagedFile):  # The next start writes it again.
            own = _written(_training(Path(folder).expanduser())) | own
        stored = stored | {name: own[name] for name in _TUNED if name in own and name in stored}
    return inherited | stored | given


def _recorded(folder: object) -> dict[str, Any]:
    return recorded_settings(Path(folder).expanduser()) if isinstance(folder, str | Path) else {}
