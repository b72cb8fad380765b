"""Filling in this folder's templates. People share the result, so it gets no secret and no local path."""

import functools
import re
from typing import Any

import jinja2

from jaxdraft import console
from jaxdraft.credentials import redact
from jaxdraft.export.names import public_name

_FOLDERS_ABOVE = re.compile(r"""(?<![^\s='"(])~?/(?:[^\s/'"]+/)+""")


def render(template: str, /, **values: Any) -> str:
    return _environment().get_template(f"{template}.jinja").render(values)


@functools.cache
def _environment() -> jinja2.Environment:
    loader = jinja2.PackageLoader("jaxdraft.report", ".")
    return jinja2.Environment(
        loader=loader, autoescape=True, finalize=_shown, trim_blocks=True, lstrip_blocks=True
    )


def _shown(value: Any) -> Any:
    if isinstance(value, list):
        return ", ".join(str(_shown(item)) for item in value)
    return console.printable(_without_paths(redact(value))) if type(value) is str else value


def _without_paths(text: str) -> str:
    return public_name(text) if text.startswith("/") and " -" not in text else _FOLDERS_ABOVE.sub("./", text)
