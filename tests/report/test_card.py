import json
import subprocess
from dataclasses import replace

import pytest
import yaml
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt

from jaxdraft.decode.speedup import recommend
from jaxdraft.drafters.eagle3.family import EAGLE3
from jaxdraft.report.card import Measured, description, serving_section
from tests.support.heads import TARGET, head

NAMES = [
    "<script>alert(1)</script> &amp;",
    "[link](x) ![image](y) *a* _b_ `c` ~~d~~ \\",
    "it's\n```\n# Forged\x1b[2J",
    "Kimi_K2.5 für 日本",
]


def card(target, prompts="prompts.jsonl", license=None):
    target, measured = replace(TARGET, name=target), Measured(2.5, [0.9, 0.4, 0.2], f"Measured on {prompts}.")
    served = serving_section(EAGLE3.serving(head(), target, f"/{prompts}", 3), "hf", recommend([]))
    return description(head(), target.name, "hf", [f"Fine-tuned from {prompts}."], measured, license) + served


@pytest.mark.parametrize("name", NAMES)
def test_names_are_text_once_rendered_and_single_words_in_a_shell(name):
    def parsed(text):
        return MarkdownIt().enable(["table", "strikethrough"]).parse(text.split("---\n", 2)[2])

    def leaves(tokens):
        return [leaf for token in tokens for leaf in token.children or [token]]

    found, plain = leaves(parsed(card(f"/{name}", name))), leaves(parsed(card("/plain")))
    assert [token.type for token in found] == [token.type for token in plain]
    shown = name.replace("\n", r"\n").replace("\x1b", r"\x1b")
    assert sum(shown in token.content for token in found if token.type == "text") == 3

    vllm = next(token.content for token in found if token.type == "fence")
    words = subprocess.check_output(["bash", "-c", f"printf '%s\\0' {vllm}"]).decode().split("\0")
    assert words[2] == json.loads(words[4])["model"] == f"/{name}"


@pytest.mark.parametrize(("target", "base_model"), [("owner/model-1.5", "owner/model-1.5"), ("/a: b", None)])
def test_only_a_hub_name_is_the_base_model(target, base_model):
    assert yaml.safe_load(card(target).split("---\n")[1]).get("base_model") == base_model


@pytest.mark.parametrize(
    ("given", "license", "name"),
    [
        (None, None, None),
        ("MIT", "mit", None),
        ("Apache 2.0", "apache-2.0", None),
        ("cc-by-nc-4.0", "cc-by-nc-4.0", None),
        ("Modified MIT", "other", "modified-mit"),
        ("1.0", "other", "1.0"),
    ],
)
def test_the_licence_is_written_as_the_hub_takes_it(given, license, name):
    metadata = ModelCard(card("owner/model", license=given)).data
    assert (metadata.get("license"), metadata.get("license_name")) == (license, name)
