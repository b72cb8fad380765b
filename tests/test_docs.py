import re
import shlex

import pytest

from jaxdraft.cli.main import parse_command
from scripts import settings_page
from tests.support.paths import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PROGRAMS = {
    "jaxdraft ": "",
    "python scripts/train.py ": "train ",
    "scripts/quickstart": "run --config smollm2-135m",
}


def commands():
    for page in PAGES:
        for block in re.findall(r"```sh\n(.*?)```", page.read_text(), re.DOTALL):
            for line in block.replace("\\\n", " ").splitlines():
                for program, command in PROGRAMS.items():
                    if line.startswith(program):
                        yield pytest.param(command + line.removeprefix(program), id=page.name)


@pytest.mark.parametrize("line", list(commands()))
def test_commands_parse(line, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my.yaml").write_text("target: T\ndata_path: chats.jsonl\n")
    arguments = shlex.split(line, comments=True)
    assert parse_command(arguments)[0] == arguments[0]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, heading in re.findall(r"\]\(([^):#]*)(?:#([^)]*))?\)", page.read_text()):
        linked = page.parent / path if path else page
        assert linked.exists(), path
        if heading:
            titles = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert heading in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]


def test_the_settings_page_is_what_the_declarations_give():
    assert settings_page.PAGE.read_text(encoding="utf-8") == settings_page.page(), (
        "run scripts/settings_page.py"
    )
