import json
import subprocess
from dataclasses import replace

import pytest
import yaml
from markdown_it import MarkdownIt

from jaxdraft.drafters.eagle3.family import EAGLE3
from jaxdraft.report.card import Measured, model_card
from tests.support.heads import TARGET, head

NAMES = [
    "<script>alert(1)</script> &amp;",
    "[link](x) ![image](y) *a* _b_ `c` ~~d~~ \\",
    "it's\n```\n# Forged\x1b[2J",
    "Kimi_K2.5 für 日本",
]


def card(target, prompts="prompts.jsonl"):
    served = EAGLE3.serving(head(), replace(TARGET, name=target), f"/{prompts}", 3)
    return model_card(head(), served, "hf", Measured(2.5, 3, f"Measured on {prompts}."))


@pytest.mark.parametrize("name", NAMES)
def test_names_are_text_once_rendered_and_single_words_in_a_shell(name):
    def parsed(text):
        return MarkdownIt().enable(["table", "strikethrough"]).parse(text.split("---\n", 2)[2])

    def leaves(tokens):
        return [leaf for token in tokens for leaf in token.children or [token]]

    found, plain = leaves(parsed(card(f"/{name}", name))), leaves(parsed(card("/plain")))
    assert [token.type for token in found] == [token.type for token in plain]
    shown = name.replace("\n", r"\n").replace("\x1b", r"\x1b")
    assert sum(shown in token.content for token in found if token.type == "text") == 2

    vllm = next(token.content for token in found if token.type == "fence")
    words = subprocess.check_output(["bash", "-c", f"printf '%s\\0' {vllm}"]).decode().split("\0")
    assert words[2] == json.loads(words[4])["model"] == f"/{name}"


@pytest.mark.parametrize(("target", "base_model"), [("owner/model-1.5", "owner/model-1.5"), ("/a: b", None)])
def test_only_a_hub_name_is_the_base_model(target, base_model):
    assert yaml.safe_load(card(target).split("---\n")[1]).get("base_model") == base_model
