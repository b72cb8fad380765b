"""What an export says of its target, and what it keeps to itself."""

import shutil

import pytest

from jaxdraft.drafters.config import EMBEDDING, LM_HEAD
from jaxdraft.errors import UserError
from jaxdraft.export.load import load_drafter, load_with_target, origin_of
from jaxdraft.export.names import public_name
from jaxdraft.export.save import Origin, export_drafter
from tests.support.heads import TARGET, head, random_weights, read_files, write_files
from tests.support.paths import PARITY


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXDRAFT_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def export(jaxdraft):
    def run(target, folder, checkpoint=PARITY / "eagle3", *flags, code=0):
        places = "--checkpoint", checkpoint, "--target", target, "--save-path", folder
        return jaxdraft("export", *places, *flags, code=code)

    return run


def write_target(folder, scale=1):
    config, tensors = read_files(PARITY / "target")
    return write_files(folder, config, {n: t * scale if "layers" in n else t for n, t in tensors.items()})


def test_no_file_has_a_local_path_and_the_target_is_found_all_the_same(export, tmp_path):
    target = write_target(tmp_path / "private" / "client" / "final")
    export(target, out := tmp_path / "project" / "out")

    for path in out.iterdir():
        assert not any(word in path.read_bytes() for word in (b"client", b"project", tmp_path.name.encode()))
    assert "vllm serve ./final" in (out / "README.md").read_text()
    assert load_with_target(shutil.copytree(out, tmp_path / "copy"), None, None)[2].name == str(target)
    shutil.rmtree(tmp_path / "cache")
    with pytest.raises(UserError, match="--target"):
        load_drafter(out)


@pytest.mark.parametrize(
    ("place", "flags", "named"),
    [
        ("client/final", ["--license", "mit"], "./final"),
        ("client/models--owner--model/snapshots/ab12", [], "owner/model"),
        ("client/final", [], None),
    ],
)
def test_speculators_format_has_a_path_only_where_it_needs_one(export, tmp_path, place, flags, named):
    target, out = write_target(tmp_path / "private" / place), tmp_path / "out"
    export(target, out, PARITY / "eagle3", "--format", "speculators", *flags)

    assert read_files(out)[0]["speculators_config"]["verifier"]["name_or_path"] == (named or str(target))
    assert any(b"client" in path.read_bytes() for path in out.iterdir()) is not bool(named)
    assert load_with_target(out, None, None)[2].name == str(target)


@pytest.mark.parametrize("license", ["./LICENSE", "https://example.org/terms", "mit\nbase_model: x"])
def test_a_licence_is_a_name(export, jaxdraft, tmp_path, license):
    flags = "--target", TARGET.name, "--save-path", tmp_path / "out", "--license", license
    for command in (["export", "--checkpoint", PARITY / "eagle3"], ["run", "--data-path", "demo-prompts"]):
        assert "a licence's name" in jaxdraft(*command, *flags, code=2).err
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("place", ["final", "models/final"])
def test_a_target_nearby_is_found_on_another_machine(export, tmp_path, place):
    export(write_target(tmp_path / "project" / place), tmp_path / "project" / "runs" / "out")
    shutil.rmtree(tmp_path / "cache")
    moved = (tmp_path / "project").rename(tmp_path / "moved")
    assert load_with_target(moved / "runs" / "out", None, None)[2].name == str(moved / place)


def test_a_model_in_the_hubs_cache_has_its_hub_name():
    assert (
        public_name("/home/me/.cache/huggingface/hub/models--Qwen--Qwen3-8B/snapshots/ab12")
        == "Qwen/Qwen3-8B"
    )


def test_an_export_replaces_only_one_for_the_same_target(export, tmp_path):
    first, other = write_target(tmp_path / "a" / "final"), write_target(tmp_path / "b" / "final", 2)
    export(first, out := tmp_path / "out")
    before = (out / "model.safetensors").read_bytes()

    assert "choose another --save-path" in export(other, out, code=2).err
    assert (out / "model.safetensors").read_bytes() == before
    export(first.rename(tmp_path / "renamed"), out)


def test_an_export_is_not_passed_off_for_another_target(export, tmp_path):
    export(target := write_target(tmp_path / "final"), out := tmp_path / "out")
    write_target(target, 2)

    assert "trained for other weights" in export(target, tmp_path / "again", out, code=2).err
    with pytest.raises(UserError, match=r"other weights.*--target"):
        load_drafter(out)


def test_the_checksum_covers_what_a_drafter_was_trained_on(tmp_path):
    export_drafter(
        head(), random_weights(head()), TARGET, out := tmp_path / "out", origin=Origin("", "held out")
    )
    assert origin_of(out) == ("", "held out") and origin_of(PARITY / "eagle3") == ("", "")
    weights = out / "model.safetensors"
    weights.write_bytes(weights.read_bytes().replace(b"held out", b"held ouT"))
    with pytest.raises(UserError, match="has changed"):
        load_drafter(out)


@pytest.mark.parametrize(
    ("case", "changed", "in_sglang"),
    [
        ("eagle3", None, True),
        ("eagle3", LM_HEAD, True),
        ("eagle3", EMBEDDING, False),
        ("blocks/dspark", None, True),
        ("blocks/dspark", LM_HEAD, False),
    ],
)
def test_the_card_has_no_command_that_would_drop_a_drafters_own_weights(
    export, tmp_path, case, changed, in_sglang
):
    config, weights = load_drafter(PARITY / case, TARGET.name)
    export_drafter(
        config, weights | ({changed: 2 * weights[changed]} if changed else {}), TARGET, tmp_path / "in"
    )
    export(TARGET.name, tmp_path / "out", tmp_path / "in")

    card = (tmp_path / "out" / "README.md").read_text()
    assert ("sglang.launch_server" in card) is in_sglang and "vllm serve" in card
