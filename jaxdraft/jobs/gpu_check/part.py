"""Runs one part: NAME SIZE WORK RESULTS. Figures are written as they come, so a failure keeps the earlier."""

import importlib
import json
import os
import sys
from pathlib import Path

import jax

from jaxdraft.devices.pools import claim_most_of_each_card, require_free_cards
from jaxdraft.jobs.gpu_check.sizes import SIZES

_MODULES = {"machine": "cards", "kernels": "cards", "run": "pipeline"}


def main(name: str, size: str, work: Path, results: Path) -> None:
    if name == "async_dispatch":
        os.environ["PJRT_GPU_ENABLE_ASYNC_DISPATCH"] = "1"
    claim_most_of_each_card()
    if size != "tiny" and jax.default_backend() != "gpu":
        sys.exit("JAX finds no GPU. Install the cuda12 extra, or try --size tiny on the CPU.")
    require_free_cards()
    part = getattr(importlib.import_module(f"{__package__}.{_MODULES.get(name, 'steps')}"), name)
    with results.open("a") as file:
        for figures in part(SIZES[size], work):
            print(json.dumps(figures), file=file, flush=True)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], Path(sys.argv[3]), Path(sys.argv[4]))
