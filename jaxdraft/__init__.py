"""A JAX/Flax trainer for drafters. These names are its Python API; its submodules are internal."""

import os

from jaxdraft.api import (
    compare_runs,
    evaluate_drafter,
    export_drafter,
    extract_features,
    load_drafter,
    measure_speedup,
    open_rows,
    plan_training,
    prepare_data,
    run_pipeline,
    scale_batch,
    train_drafter,
    write_report,
)
from jaxdraft.devices.cuda_plugin import defer_cuda_plugin
from jaxdraft.errors import UserError

# Every command, function and worker process passes here before it loads JAX or transformers.
os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # It would advise installing PyTorch.
defer_cuda_plugin()

__all__ = [
    "UserError",
    "compare_runs",
    "evaluate_drafter",
    "export_drafter",
    "extract_features",
    "load_drafter",
    "measure_speedup",
    "open_rows",
    "plan_training",
    "prepare_data",
    "run_pipeline",
    "scale_batch",
    "train_drafter",
    "write_report",
]
