"""What flags may change in a starting drafter, and what `plan` reads of one. Nothing here trains."""

import dataclasses
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub
import numpy as np
import pytest

from jaxdraft.cli.main import parse_command
from jaxdraft.drafters.config import DRAFT_IDS, LM_HEAD
from jaxdraft.drafters.families import family_of
from jaxdraft.errors import UserError
from jaxdraft.export.load import load_drafter
from jaxdraft.models.target import read_target_config, read_target_head
from jaxdraft.pipeline.plan import planned_run
from jaxdraft.train.spec import specify_run
from tests.support import parity
from tests.support.paths import PARITY


def settings_of(start, *flags, command="train"):
    places = ["--data-path", "none", "--save-path", "none"] if command == "train" else []
    words = [command, "--target", parity.TARGET, "--from-pretrained", start, *places, *flags]
    return parse_command([str(word) for word in words])[1]


def spec_of(case, *flags):
    return specify_run(settings_of(PARITY / case, *flags), read_target_config(str(parity.TARGET)))


@pytest.mark.parametrize(
    ("case", "flags", "changes"),
    [
        ("eagle3", ["--sliding-window", 7], {"windows": (7,)}),
        ("sliding-window", ["--sliding-window", 0], {"windows": (None,)}),
        ("eagle3", ["--norm-output"], {"norm_output": True}),
        ("blocks/dflash", ["--block-size", 7, "--mask-token-id", 3], {"block_size": 7, "mask_token_id": 3}),
        ("blocks/dflash", ["--sliding-window", 9], {"windows": (9, 9)}),
        (
            "blocks/dflash",
            ["--sliding-window", 9, "--full-attention-indices", 1, "--no-sliding-window-non-causal"],
            {"windows": (9, None), "causal": (True, False)},
        ),
    ],
)
def test_flags_change_what_they_name_and_no_tensor(case, flags, changes):
    spec, (config, weights) = spec_of(case, *flags), load_drafter(PARITY / case, parity.TARGET)
    assert config != spec.config == dataclasses.replace(config, **changes)
    np.testing.assert_equal(spec.first_weights(read_target_head(str(parity.TARGET))), weights)


@pytest.mark.parametrize(
    "case", ["sliding-window", "yarn", "blocks/dspark-window", "blocks/dspark-dpace-yarn"]
)
def test_flags_that_repeat_the_start_change_nothing(case):
    start = load_drafter(PARITY / case, parity.TARGET)[0]
    flags = ["--sliding-window", start.reach, "--rope-theta", start.layer.rope.rope_theta]
    assert spec_of(case, *flags, "--draft-vocab-size", start.draft_vocab_size).config == start


def test_ropes_base_and_its_scaling_change_apart():
    rope = load_drafter(PARITY / "yarn", parity.TARGET)[0].layer.rope
    assert spec_of("yarn", "--rope-theta", 777).config.layer.rope == dataclasses.replace(rope, rope_theta=777)
    plain = spec_of("yarn", "--rope-scaling", "{}").config.layer.rope
    assert (plain.rope_type, plain.rope_theta) == ("default", rope.rope_theta)


@pytest.mark.parametrize(
    ("case", "flags", "cause"),
    [
        ("eagle3", ["--num-layers", 2], "--num-layers is 2, but"),
        ("eagle3", ["--fc-norm"], "--fc-norm is True, but"),
        ("eagle3", ["--draft-vocab-size", 50], "can only grow"),
        ("blocks/dspark", ["--markov-rank", 3], "--markov-rank is 3, but"),
        ("blocks/dspark", ["--block-size", 9, "--sliding-window", 8], "shorter than its block"),
    ],
)
def test_flags_that_contradict_its_tensors_are_refused(case, flags, cause):
    with pytest.raises(UserError, match=cause):
        spec_of(case, *flags)


@pytest.mark.parametrize("bundled", ["kimi-k2.5", "smollm2-135m-dspark"])
def test_its_shape_beats_a_bundled_configs(bundled):
    assert spec_of("yarn", "--config", bundled).config == load_drafter(PARITY / "yarn", parity.TARGET)[0]


@pytest.mark.parametrize("size", [120, 160])
@pytest.mark.parametrize("case", ["eagle3", "blocks/dspark-draft-vocab"])
def test_new_tokens_displace_no_draft_and_their_rows_learn(case, size):
    spec, (config, before) = (
        spec_of(case, "--draft-vocab-size", size),
        load_drafter(PARITY / case, parity.TARGET),
    )
    after, example = spec.first_weights(read_target_head(str(parity.TARGET))), parity.examples()[0]

    def drafts(config, weights):
        logits = family_of(config).module(config, weights)(example.token_ids[1:], example.aux_states[:-1])
        return weights[DRAFT_IDS][np.argmax(logits, -1)]

    assert spec.settings.train_lm_head and len(after[DRAFT_IDS]) == size
    np.testing.assert_equal(drafts(spec.config, after), drafts(config, before))


def test_an_output_layer_that_stays_frozen_gets_the_targets_rows():
    spec, head = (
        spec_of("eagle3", "--draft-vocab-size", 160, "--no-train-lm-head"),
        read_target_head(str(parity.TARGET)),
    )
    new = np.setdiff1d(np.arange(160), spec.pretrained.weights[DRAFT_IDS])
    np.testing.assert_equal(spec.first_weights(head)[LM_HEAD].T[new], head.head[new])
    assert not spec.settings.train_lm_head and not spec_of("eagle3").settings.train_lm_head


def test_plan_reads_no_more_than_the_header_and_checks_it(tmp_path):
    start = shutil.copytree(PARITY / "eagle3", tmp_path / "start")
    content = (start / "model.safetensors").read_bytes()
    (start / "model.safetensors").write_bytes(content[: 8 + int.from_bytes(content[:8], "little")])
    assert planned_run(settings_of(start, command="plan")).config == spec_of("eagle3").config

    config = json.loads((start / "config.json").read_text())
    config["transformer_layer_config"]["intermediate_size"] += 1
    (start / "config.json").write_text(json.dumps(config))
    with pytest.raises(UserError, match="with the shape"):
        planned_run(settings_of(start, command="plan"))


def test_plan_downloads_no_weights(store, monkeypatch):
    content, sent = (PARITY / "eagle3" / "model.safetensors").read_bytes(), []

    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            first, last = map(int, self.headers["range"].removeprefix("bytes=").split("-"))
            sent.append(content[first : last + 1])
            self.send_response(206)
            self.end_headers()
            self.wfile.write(sent[-1])

    def download(model, filename):
        assert filename == "config.json"
        return PARITY / "eagle3" / filename

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
        monkeypatch.setattr(
            huggingface_hub, "hf_hub_url", lambda *_: f"http://127.0.0.1:{server.server_port}"
        )
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        run = planned_run(settings_of("owner/drafter", "--data-path", store, command="plan"))
        server.shutdown()
    np.testing.assert_equal(run.vocabulary(), spec_of("eagle3").vocabulary())
    assert sum(map(len, sent)) < len(content) / 10
