import functools
import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from unittest.mock import Mock

import huggingface_hub
import ml_dtypes
import numpy as np
import pytest
from huggingface_hub import errors

from jaxdraft import hub
from jaxdraft.errors import UserError
from tests.support.tiny import CONFIG, random_tensors, write_model, write_target

NORM = "model.norm.weight"


@pytest.mark.parametrize("shards", [1, 3])
@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_tensors_keep_their_values_and_type(tmp_path, shards, dtype):
    tensors = random_tensors(dtype=dtype)
    name = write_model(tmp_path, CONFIG, tensors, shards)
    assert sorted(hub.tensor_names(name)) == sorted(tensors)
    read = hub.read_tensors(name, [NORM, "model.embed_tokens.weight"])
    assert len(read) == 2
    for key, tensor in read.items():
        assert tensor.dtype == dtype
        np.testing.assert_array_equal(tensor, tensors[key])


def test_only_the_shards_that_are_needed_are_downloaded(tmp_path, monkeypatch):
    write_target(tmp_path, shards=5)
    fetched = []

    def download(model, filename):
        if not (tmp_path / filename).exists():
            raise errors.RemoteEntryNotFoundError("absent", response=Mock(headers={}))
        fetched.append(filename)
        return tmp_path / filename

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    hub.read_tensors("owner/model", [NORM, "lm_head.weight"])
    assert fetched == ["model.safetensors.index.json", "model-4.safetensors"]


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (errors.GatedRepoError, "is gated"),
        (errors.RepositoryNotFoundError, "no such model"),
        (errors.HfHubHTTPError, "Downloading config.json of owner/model failed"),
    ],
)
def test_the_hubs_refusals_are_explained(monkeypatch, error, message):
    refusal = error("refused", response=Mock(headers={}))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", Mock(side_effect=refusal))
    with pytest.raises(UserError, match=message):
        hub.read_config("owner/model")


def test_offline_a_cached_model_works_and_another_is_explained(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    cached, commit = tmp_path / "models--owner--model", "a" * 40
    write_target(cached / "snapshots" / commit, shards=2)
    (cached / "refs").mkdir()
    (cached / "refs" / "main").write_text(commit)
    assert hub.read_tensors("owner/model", [NORM])[NORM].shape == (32,)
    assert hub.fetch("owner/model", "generation_config.json") is None
    with pytest.raises(UserError, match="cannot be reached"):
        hub.read_config("owner/other")


@pytest.mark.parametrize("status", [403, 503, 404])
def test_only_a_hub_that_says_so_lacks_a_file(tmp_path, monkeypatch, status):
    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(status)
            self.send_header("X-Error-Code", "EntryNotFound" if status == 404 else "Other")
            self.end_headers()

    cached, commit = tmp_path / "models--owner--model", "a" * 40
    folder = write_target(cached / "snapshots" / commit)
    (cached / "refs").mkdir()
    (cached / "refs" / "main").write_text(commit)
    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        download = functools.partial(
            huggingface_hub.hf_hub_download, endpoint=f"http://127.0.0.1:{server.server_port}", token=False
        )
        monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr("time.sleep", lambda _: None)
        assert hub.fingerprint("owner/model") == hub.fingerprint(folder) != ""
        if status != 404:
            with pytest.raises(UserError, match=f"(?s)did not say whether.*{status}"):
                hub.fetch("owner/model", "generation_config.json")
            (cached / ".no_exist" / commit).mkdir(parents=True)
            (cached / ".no_exist" / commit / "generation_config.json").touch()
        assert hub.fetch("owner/model", "generation_config.json") is None
        server.shutdown()


def test_paths_that_are_no_model_are_explained(tmp_path):
    with pytest.raises(UserError, match=r"has no config\.json"):
        hub.read_config(tmp_path)
    with pytest.raises(UserError, match="neither a folder nor"):
        hub.read_config(tmp_path / "absent")
    with pytest.raises(UserError, match="saved as safetensors"):
        hub.tensor_names(tmp_path)
    with pytest.raises(UserError, match="is a file"):
        hub.read_config(Path(write_target(tmp_path)) / "config.json")


def test_damaged_weights_are_named(tmp_path):
    name = write_target(tmp_path, shards=2)
    shard, index = tmp_path / "model-1.safetensors", tmp_path / "model.safetensors.index.json"
    with pytest.raises(UserError, match="no tensor named absent"):
        hub.read_tensors(name, ["absent"])
    shard.write_bytes(shard.read_bytes()[:-8])
    with pytest.raises(UserError, match=r"model-1\.safetensors cannot be read"):
        hub.read_tensors(name, [NORM])
    shard.unlink()
    with pytest.raises(UserError, match=r"has no model-1\.safetensors"):
        hub.read_tensors(name, [NORM])
    index.write_text(json.dumps({"weight_map": {NORM: "model-0.safetensors"}}))
    with pytest.raises(UserError, match=NORM):
        hub.read_tensors(name, [NORM])
    index.write_text("{}")
    with pytest.raises(UserError, match="weight_map"):
        hub.tensor_names(name)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_a_copy_is_the_same_model_under_any_name_in_any_shards_and_type(tmp_path, dtype):
    tensors = random_tensors(dtype=ml_dtypes.bfloat16)
    original = write_model(tmp_path / "original", CONFIG, tensors)
    copy = write_model(tmp_path / "copy", CONFIG, {n: t.astype(dtype) for n, t in tensors.items()}, 3)
    assert hub.same_weights(original, copy) and hub.same_model(copy, original)


@pytest.mark.parametrize("changed", [NORM, "lm_head.weight", "model.layers.3.self_attn.v_proj.weight"])
def test_a_light_fine_tune_in_a_folder_of_the_same_name_is_another_model(tmp_path, changed):
    tensors = random_tensors()
    one = write_model(tmp_path / "a" / "final", CONFIG, tensors)
    other = write_model(tmp_path / "b" / "final", CONFIG, tensors | {changed: tensors[changed] * 1.002})
    assert not hub.same_model(one, other)


def test_a_quantized_copy_is_the_same_model_and_only_what_is_at_hand_counts(tmp_path):
    tensors = random_tensors()
    original = write_model(tmp_path / "original", CONFIG, tensors, 5)
    layers = {n: t.astype(np.int8) if t.ndim == 2 else 2 * t for n, t in tensors.items() if "layers" in n}
    assert hub.same_weights(original, write_model(tmp_path / "small", CONFIG, tensors | layers))
    other, whole = write_target(tmp_path / "other", seed=1), hub.fingerprint(original)
    for number in range(4):
        (tmp_path / "original" / f"model-{number}.safetensors").unlink()
    assert hub.same_weights("gone", original, whole) and hub.same_weights(other, original) is False


def test_a_record_outlives_its_folder_and_names_decide_only_without_weights(tmp_path):
    name = write_target(tmp_path / "final")
    recorded = hub.fingerprint(name)
    write_target(tmp_path / "final", seed=1)
    assert not hub.same_model(name, name, recorded)
    assert hub.same_weights("owner/final", name) is None and hub.same_model("owner/final", name)
    assert not hub.same_model("owner/other", name) and not hub.same_model("\0" + "x" * 5000, name)


def test_the_search_for_a_moved_model_finds_no_other(tmp_path):
    original = write_target(tmp_path / "old" / "a" / "final")
    recorded, holder = hub.fingerprint(original), tmp_path / "new" / "b" / "run"
    (tmp_path / "old").rename(tmp_path / "new")
    write_target(tmp_path / "new" / "b" / "final", seed=1)
    assert hub.locate(original, holder, recorded) == str(tmp_path / "new" / "a" / "final")
    assert hub.locate(original, holder) == original
    (tmp_path / "new" / "a").rename(tmp_path / "new" / "c")
    assert hub.locate(original, holder, recorded) == original
