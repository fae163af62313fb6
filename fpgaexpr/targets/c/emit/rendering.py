"""The Jinja2 templates of C and HLS projects."""

from __future__ import annotations

from functools import cache
from pathlib import Path
from typing import Any

import jinja2

from .... import assets
from ....ir.names import sanitise_comment
from .port_macros import port_macros


def code_templates(*folders: Path) -> jinja2.Environment:
    """Return a Jinja2 environment for source code, in which an undefined name is an error."""
    return jinja2.Environment(
        loader=jinja2.FileSystemLoader(folders),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )


@cache
def _environment() -> jinja2.Environment:
    templates = code_templates(Path(__file__).with_name("templates"), assets.path("hls_templates"))
    templates.filters["comment"], templates.globals["port_macros"] = sanitise_comment, port_macros
    return templates


def render(template: str, /, **values: Any) -> str:
    """Fill in a template of C or HLS, named without its `.j2`."""
    return _environment().get_template(f"{template}.j2").render(values)


def macros() -> object:
    """Return an object whose attributes are the macros of helpers.c.j2."""
    return _environment().get_template("helpers.c.j2").module
