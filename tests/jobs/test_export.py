import os
import subprocess
import sys

import numpy as np
import pytest

from jaxdraft.export.load import load_drafter
from jaxdraft.runs.checkpoint import read_trained
from tests.support import parity
from tests.support.heads import read_files
from tests.support.paths import DATA, PARITY


@pytest.fixture
def export(jaxdraft, tmp_path):
    def run(checkpoint, *flags, code=0):
        return jaxdraft(
            "export", "--checkpoint", checkpoint, "--save-path", tmp_path / "out", *flags, code=code
        )

    return run


def test_a_published_drafter_is_converted_with_its_vocabulary(export, tmp_path):
    flags = ("--format", "speculators", "--dtype", "float16", "--target-layer-ids", "1,3,6")
    printed = export(DATA / "eagle-authors", "--target", parity.TARGET, *flags)

    config, tensors = read_files(tmp_path / "out")
    assert (printed.out, printed.err) == (f"{tmp_path / 'out'}\n", "")
    assert config["eagle_aux_hidden_state_layer_ids"] == [1, 3, 6]
    assert (tensors["d2t"].tolist(), tensors["embed_tokens.weight"].dtype) == ([0, 4, 7], np.float16)


def test_only_a_run_has_steps(export, tmp_path):
    assert "not a training run" in export(PARITY / "eagle3", "--step", "best", code=2).err
    assert not (tmp_path / "out").exists()


def test_export_starts_no_accelerator(tmp_path):
    """JAX fails at its first array if it is told to use a platform that is absent."""
    script = "import jax; from jaxdraft.cli.main import main; main(); print(jax.default_backend())"
    flags = ["export", "--checkpoint", PARITY / "eagle3", "--save-path", tmp_path]

    printed = subprocess.check_output(
        [sys.executable, "-c", script, *flags], env=os.environ | {"JAX_PLATFORMS": "cuda"}, text=True
    )

    assert printed.split() == [str(tmp_path), "cpu"]


@pytest.mark.slow
def test_a_run_is_exported_at_the_step_asked_for(jaxdraft, export, tmp_path):
    run, store = tmp_path / "run", parity.write_store(tmp_path / "store", parity.examples())
    recipe = "--max-steps 2 --checkpoint-steps 1 --total-seq-len 64 --ttt-steps 1 --train-data-ratio 0.6"
    jaxdraft("train", "--target", parity.TARGET, "--data-path", store, "--save-path", run, *recipe.split())

    for step in ("1", "last"):
        export(run, "--step", step, "--export-dtype", "float32")
        trained = read_trained(run, step)
        np.testing.assert_equal(load_drafter(tmp_path / "out"), (trained.config, trained.weights))

    card = (tmp_path / "out" / "README.md").read_text()
    assert f"**{trained.validation['acceptance_length']:.2f}**" in card and "An estimate" in card
    assert "was trained on boundaries [2, 4, 5]" in export(run, "--target-layer-ids", "1,2,3", code=2).err
    assert "did not write" in jaxdraft("export", "--checkpoint", run, "--save-path", run, code=2).err
