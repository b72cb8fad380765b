"""speculators' training flags that have no setting of the same name here.

Each is honoured, accepted with a note, or refused with the reason. The manual lists them.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jaxdraft.config.fields import flag
from jaxdraft.errors import UserError

_OTHER_ALGORITHMS = (
    *("num_depths", "down_sample_ratio", "down_sample_ratio_min"),
    *("num_speculative_steps", "step_weight_beta"),
)

# Flags with a value, and why the value does not matter.
_IGNORED = {
    "num_workers": "rows are read on threads, and --prefetch-gib bounds them",
    "prefetch_factor": "--prefetch-gib bounds the rows that are read ahead",
    "draft_attn_impl": "--attention chooses the kernel",
    "loss_implementation": "the loss is always computed a chunk at a time",
    "data_format_version": "a dump's format is told from its content",
    "log_dir": "logs go to --save-path",
    "on_generate": "features made with --online are never kept",
    "generation_validation_retries": "--max-retries covers bad features too",
    "max_consecutive_generation_failures": "--max-bad-share sets when to give up",
    "on_missing": "samples without features are skipped up to --max-bad-share, and --online makes features",
} | dict.fromkeys(_OTHER_ALGORITHMS, "it concerns a family that jaxdraft lacks")

# The same, for switches.
_IGNORED_SWITCHES = {
    "fsdp_shard": "weights and optimizer state are always sharded",
    "gradient_checkpointing": "activations exist for one chunk at a time anyway",
    "save_best": "the best checkpoint is always kept",
    "use_off_policy_tokens": "the unroll is always fed the data's tokens",
    "draft_mrope_full_head_hack": "the drafter has plain RoPE",
    "deterministic_cuda": "set XLA_FLAGS=--xla_gpu_deterministic_ops=true for that",
}

# The one value that is supported.
_FIXED = {
    "draft_hidden_act": "silu",
    "hidden_states_backend": "file",
    "muon_ns_steps": "5",
    "muon_adjust_lr_fn": "match_rms_adamw",
    "scheduler_num_cosine_cycles": "0.5",
}

_REFUSED = {
    "draft_config": "give the shape with --num-attention-heads, --intermediate-size and the like",
    "embed_requires_grad": "SGLang always uses the target's embedding, so it stays frozen",
    "dry_run": "`jaxdraft plan` takes the same flags, and trains nothing",
    "dump_config": "a run writes its settings to config.yaml in --save-path",
}

# Where these must point, within --data-path.
_IN_THE_DUMP = {"hidden_states_path": "hidden_states", "token_freq_path": "token_freq.pt"}


def take_flags(
    parser: argparse.ArgumentParser, command: str, arguments: Sequence[str]
) -> tuple[dict[str, Any], list[str]]:
    """Returns speculators' flags by name, and the other arguments. `parser` has no flags yet."""
    for name in (*_IGNORED, *_FIXED, *_IN_THE_DUMP, "draft_config", "hidden_states_dtype"):
        parser.add_argument(flag(name))
    for name in (*_IGNORED_SWITCHES, "embed_requires_grad", "dry_run", "dump_config"):
        parser.add_argument(flag(name), action=argparse.BooleanOptionalAction)
    parser.add_argument("--no-resume-from-checkpoint", action="store_true")
    parser.add_argument("--full-attention-indices", nargs="*", type=int)
    taken, others = parser.parse_known_args(arguments)
    # speculators trains in its --hidden-states-dtype. To `plan`, as to `run`, it is the store's type.
    if dtype := vars(taken).pop("hidden_states_dtype", None):
        if command == "plan":
            others = ["--hidden-states-dtype", dtype, *others]
        elif not any(word.partition("=")[0] == "--dtype" for word in others):
            others = ["--dtype", dtype, *others]
    return vars(taken), others


def apply_flags(taken: dict[str, Any], values: dict[str, Any]) -> list[str]:
    """Changes the settings' `values` as the flags ask. Returns a note on each flag that has no effect."""
    notes = []
    for name, value in taken.items():
        if reason := (_IGNORED | _IGNORED_SWITCHES).get(name):
            notes.append(f"{flag(name)} has no effect: {reason}.")
        elif name in _FIXED and value != _FIXED[name]:
            raise UserError(f"{flag(name)} {value} is not supported: jaxdraft has only {_FIXED[name]}.")
        elif name in _REFUSED and value:
            raise UserError(f"{flag(name)} is not supported: {_REFUSED[name]}.")
        elif name in _IN_THE_DUMP:
            paths = values.get("data_path") or ["."]
            expected = Path(paths[0]) / _IN_THE_DUMP[name]
            if Path(value).resolve() != expected.resolve():
                raise UserError(f"{flag(name)}: jaxdraft reads {expected}. Make that a link to {value}.")
    if full := taken.get("full_attention_indices"):
        values["full_attention_indices"] = full
    if (
        taken.get("no_resume_from_checkpoint")
        and (Path(values.get("save_path") or ".") / "checkpoints").exists()
    ):
        raise UserError("--no-resume-from-checkpoint would overwrite the run in --save-path. Choose another.")
    loggers = [name for item in values.get("logger", ()) for name in item.replace(",", " ").split()]
    if absent := sorted({"trackio", "mlflow"} & set(loggers)):
        notes.append(f"--logger {' and '.join(absent)} has no effect: there are tensorboard and wandb.")
        values["logger"] = [name for name in loggers if name not in absent]
    if values.get("from_pretrained") == "":
        del values["from_pretrained"]
    return notes
