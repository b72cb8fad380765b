"""What the card says of llama.cpp, and the drafters that --llama-cpp makes and refuses."""

import subprocess
from dataclasses import replace

import pytest

from jaxdraft.config.drafter import HeadSettings
from jaxdraft.drafters import llama_cpp
from jaxdraft.drafters.config import EMBEDDING, LM_HEAD
from jaxdraft.drafters.families import family_of, new_drafter, serving_of
from jaxdraft.models.architecture import bundled_target
from tests.support import parity
from tests.support.block_heads import dflash, dflash2, dspark
from tests.support.heads import KIMI, LATENT, LINEAR, LLAMA3, TARGET, YARN, head, read_files
from tests.support.paths import PARITY

FAMILIES = ("eagle3", "dflash", "dspark", "dflash2")
GPT_OSS = replace(TARGET, architectures=("GptOssForCausalLM",))
SLIDING = {"windows": (8, 8), "causal": (True, True)}
USUAL_YARN = replace(YARN, mscale=None, mscale_all_dim=None)


def warnings(config, target=TARGET, format="hf", own=()):
    serving = serving_of(config, target, "drafter", 3, own)
    found = llama_cpp.warnings(serving, format)
    assert bool(found) != bool(llama_cpp.commands(serving, format))
    assert "llama.cpp" not in " ".join(serving.warnings(format))
    return found


@pytest.mark.parametrize(
    ("config", "given"),
    [
        (head(norm_before_fc=True, norm_before_residual=True, rope=LLAMA3), {"format": "speculators"}),
        (head(rope=USUAL_YARN), {"own": [EMBEDDING, LM_HEAD]}),
        (head(boundaries=(2, 4, 8)), {"target": GPT_OSS}),
        (dflash(**SLIDING, rope=LINEAR), {"own": [EMBEDDING, LM_HEAD]}),
        (dflash2(selector_top_k=5), {}),
        (dspark(draft_vocab_size=96), {"own": [LM_HEAD], "format": "speculators"}),
        (dspark(confidence_head=False, confidence_with_markov=False, sample_from_anchor=False), {}),
    ],
)
def test_what_it_reads_gets_no_warning(config, given):
    assert not warnings(config, **given)


@pytest.mark.parametrize(
    ("config", "given", "problem"),
    [
        (head(fc_norm=True), {"target": KIMI}, "hands out no hidden states"),
        (head(fc_norm=True), {}, "refuse fc_norm"),
        (head(norm_output=True), {}, "silently ignore norm_output"),
        (head(windows=(8,)), {}, "silently ignore the sliding window"),
        (head(windows=(None, None)), {}, "all but one layer"),
        (head(qk_norm=True), {}, "all but one layer"),
        (head(latent=LATENT), {}, "all but one layer"),
        (head(boundaries=(2, 4)), {}, "refuse 2 boundaries"),
        (head(boundaries=(2, 4, 8)), {}, "not tap boundary 8"),
        (head(qkv_bias=True), {}, "biases"),
        (head(rope=YARN), {}, "misread this yarn"),
        (head(rope=replace(USUAL_YARN, truncate=False)), {}, "misread this yarn"),
        (dflash(rope=LLAMA3), {}, "misread this llama3"),
        (dflash(boundaries=(2, 4, 8)), {"target": GPT_OSS}, "not tap boundary 8"),
        (dflash(hidden_size=48), {}, "hidden size"),
        (dflash(), {"format": "speculators"}, "Use --format hf"),
        (dflash(windows=(8, None), causal=(True, False)), {}, "attend both ways"),
        (dflash(draft_vocab_size=96), {}, "draft vocabulary"),
        (dflash(sample_from_anchor=True), {}, "wrong slots"),
        (dflash2(selector_top_k=6), {}, "its 42 values"),
        (dflash2(selector_top_k=4, draft_vocab_size=96), {}, "draft vocabulary in DFlash2"),
        (dspark(**SLIDING), {"format": "speculators"}, "Use --format hf"),
        (dspark(confidence_with_markov=False), {}, "Markov head"),
        (dspark(markov_rank=0, confidence_head=False, confidence_with_markov=False), {}, "Markov head"),
        (dspark(), {"own": [LM_HEAD]}, "own output layer"),
    ],
)
def test_each_fault_is_named(config, given, problem):
    (warning,) = warnings(config, **given)
    assert warning.startswith("llama.cpp would") and problem in warning


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("rope", [USUAL_YARN, YARN, LLAMA3])
def test_the_flag_gives_a_drafter_that_all_three_engines_read(family, rope):
    target = bundled_target("Qwen/Qwen3-8B")
    target = replace(target, layer=replace(target.layer, rope=rope))
    settings = HeadSettings(speculator_type=family, llama_cpp=True)
    config = new_drafter(settings, target, target.boundaries(), target.vocab_size, None)

    assert not warnings(config, target) and not serving_of(config, target, "", 3, ()).warnings()
    assert (config.layer.rope == rope) == (rope == USUAL_YARN or (rope, family) == (LLAMA3, "eagle3"))


@pytest.mark.parametrize(("vocabulary", "kept"), [(160, False), (96, True)])
def test_dspark_tells_the_converter_to_drop_the_embedding_where_it_drops_the_output_layer(vocabulary, kept):
    config = dspark(draft_vocab_size=vocabulary)
    stored = family_of(config).adapter.config_json(config, TARGET, "hf", "float32", 3)
    assert stored.get("has_embed_tokens", True) is kept


@pytest.mark.parametrize(("target", "folder"), [("owner/model", "/hub/owner/model"), ("./it's", "./it's")])
def test_a_shell_reads_the_commands(target, folder):
    serving = serving_of(dflash2(selector_top_k=4), replace(TARGET, name=target), "./a $drafter", 3, ())
    programs = 'hf() { echo "/hub/$2"; }; python() { printf "%s\\n" "$@"; }; llama-server() { echo "$@"; }\n'
    script = programs + llama_cpp.commands(serving, "hf")["llama.cpp"]
    *converter, server = subprocess.check_output(["bash", "-c", script], text=True).splitlines()

    assert converter[1:] == ["./a $drafter", "--outfile", "drafter.gguf", "--target-model-dir", folder]
    assert server.endswith("-md drafter.gguf --spec-type draft-dflash --spec-draft-n-max 3")


def run(store, folder, *flags):
    paths = "--target", parity.TARGET, "--data-path", store, "--save-path", folder
    return "run", *paths, "--total-seq-len", 82, "--ttt-steps", 1, "--max-steps", 1, "--llama-cpp", *flags


@pytest.mark.parametrize(
    ("flags", "problem"),
    [
        (["--norm-output"], "norm_output"),
        (["--speculator-type", "dflash", "--format", "speculators"], "Use --format hf"),
        (["--speculator-type", "dspark", "--train-lm-head"], "own output layer"),
    ],
)
def test_the_flag_refuses_before_any_work(jaxdraft, store, tmp_path, flags, problem):
    error = jaxdraft(*run(store, tmp_path / "job", *flags), code=2).err
    assert "--llama-cpp does not allow" in error and problem in error
    assert [path.name for path in (tmp_path / "job").iterdir()] == ["manifest.json"]


def test_the_card_has_the_commands_or_the_reasons(jaxdraft, store, tmp_path):
    jaxdraft(*run(store, tmp_path / "job"))
    drafter = tmp_path / "job" / "drafter"
    stored, card = read_files(drafter)[0], (drafter / "README.md").read_text()
    assert stored["norm_before_fc"] and not stored["fc_norm"] and not stored["norm_output"]
    assert "convert_hf_to_gguf.py ./drafter" in card and "--spec-type draft-eagle3" in card
    assert "would" not in card

    places = "--checkpoint", PARITY / "blocks" / "dflash", "--target", parity.TARGET
    printed = jaxdraft("export", *places, "--save-path", tmp_path / "out", "--format", "speculators")
    card = (tmp_path / "out" / "README.md").read_text()
    assert "- llama.cpp would misread or refuse" in card and "gguf" not in card
    assert "llama.cpp" not in printed.err
