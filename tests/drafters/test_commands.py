import re
import shlex
from dataclasses import replace

import pytest

from jaxdraft import console
from jaxdraft.backends import command as launch
from jaxdraft.cli.main import parse_command
from jaxdraft.drafters.eagle3.family import EAGLE3
from jaxdraft.drafters.engines import Host
from jaxdraft.models.architecture import TargetConfig, bundled_target, describe_target
from tests.support import tiny
from tests.support.heads import TARGET, head
from tests.support.paths import ROOT

KIMI = bundled_target("moonshotai/Kimi-K2.5")
BOUNDARIES = (2, 30, 58)


def words(command):
    return shlex.split(command.replace("\\\n", ""))


def kimi_serving(config="kimi-k2.5", target=KIMI):
    drafter = EAGLE3.new_config(parse_command(["plan", "--config", config])[1], target, BOUNDARIES, 32000)
    return EAGLE3.serving(drafter, target, "out/drafter", 3)


@pytest.mark.parametrize("config", ["kimi-k2.5", "kimi-k2.5-mla"])
def test_kimi_is_served_on_eight_cards_with_its_own_code(config):
    vllm, sglang = (command.split("\n")[0] for command in kimi_serving(config).commands().values())
    assert vllm.endswith("K2.5 --tensor-parallel-size 8 --trust-remote-code --max-model-len auto \\")
    assert sglang.endswith("K2.5 --tensor-parallel-size 8 --trust-remote-code \\")


def test_the_kimi_guide_has_the_commands_and_the_figures_that_are_printed():
    guide = (ROOT / "docs" / "kimi.md").read_text()
    extracting, served = map(words, re.findall(r"^vllm serve (?:.*\\\n)*.*", guide, re.MULTILINE))
    assert extracting == words(launch.server_command(KIMI, BOUNDARIES))
    assert served == words(kimi_serving().commands()["vLLM"])
    printed = launch.with_states_command("Start:", KIMI, BOUNDARIES), *kimi_serving().remarks()
    for text, figure in zip(printed, ("about 130,000 tokens", "about 225,000 tokens"), strict=True):
        assert figure in text and figure in guide.replace("\n", " ")
    assert "--decode-context-parallel-size" in printed[0] and "--decode-context-parallel-size" in guide


def test_a_small_target_gets_no_remark_and_only_the_flag_that_states_always_need():
    message, *command = console.printable(launch.with_states_command("Start:", TARGET, (2, 4, 5))).split("\n")
    assert (message, command[0]) == ("Start:", f"vllm serve {TARGET.name} --max-model-len auto \\")
    assert command[-1].startswith("  --")
    assert not EAGLE3.serving(head(), TARGET, "drafter", 3).remarks()


@pytest.mark.parametrize("name", ["config.json", "tokenizer_config.json"])
def test_code_that_comes_with_the_model_or_its_tokenizer_is_trusted_in_the_command(tmp_path, name):
    target = tiny.write_target(tmp_path)
    assert not describe_target(target).remote_code
    (tmp_path / name).write_text('{"auto_map": {"Auto": "own.Class"}, ' + (tmp_path / name).read_text()[1:])
    command = f"vllm serve {target} --trust-remote-code \\\n  --host 127.0.0.1"
    assert launch.with_replies_command("Start:", target) == f"Start:\n{command}"


def test_the_cache_takes_what_vllms_planner_gives_it():
    assert [Host(KIMI, states=n).token_bytes(8, fp8) for fp8 in (False, True) for n in (0, 4)] == [
        70_272,
        127_616,
        35_136,
        92_480,
    ]
    assert Host(KIMI).cache_bytes(8) / 35_136 == pytest.approx(480_000, rel=0.02)
    sizes = {"hidden_size": 2880, "num_attention_heads": 64, "num_key_value_heads": 8, "head_dim": 64}
    layers = {"num_hidden_layers": 36, "layer_types": ["sliding_attention", "full_attention"] * 18}
    assert (
        Host(TargetConfig.from_dict(tiny.CONFIG | sizes | layers, "hybrid"), states=4).token_bytes(1)
        == 626_688
    )


@pytest.mark.parametrize(("scheme", "size"), [(None, 2), ({"num_bits": 8, "type": "float"}, 1)])
def test_a_target_may_ask_for_an_fp8_cache(scheme, size):
    target = TargetConfig.from_dict(
        tiny.CONFIG | {"quantization_config": {"kv_cache_scheme": scheme}}, "target"
    )
    assert Host(target).token_bytes(1) == size * Host(target).token_bytes(1, fp8=True)


def test_a_target_that_no_engine_taps_has_no_command_and_no_remark():
    served = kimi_serving(target=replace(KIMI, architectures=("DeciLMForCausalLM",)))
    assert not served.commands() and not served.remarks() and len(served.warnings()) == 2


def test_a_server_for_boundary_0_of_kimi_gets_a_warning(capsys):
    launch.warn_of_boundaries(KIMI, BOUNDARIES)
    launch.warn_of_boundaries(TARGET, (0, 4, 5))
    assert not capsys.readouterr().err
    launch.warn_of_boundaries(KIMI, (0, 30, 58))
    assert "vLLM would crash on boundary 0" in capsys.readouterr().err
