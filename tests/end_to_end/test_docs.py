"""The manual's examples run, in order, each page in a folder of its own."""

import re
import shlex
import subprocess
from pathlib import Path

import numpy as np
import pytest
from product import X, cli

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
WITH_EXAMPLES = [page for page in PAGES if re.search("```(python|sh|c)\n", page.read_text())]


def shell(block):
    for line in block.splitlines():
        command = line.removeprefix("! ")
        if command.startswith("fpgaexpr "):
            result = cli(*shlex.split(command, comments=True)[1:])
            assert result.status == (line != command), f"{line}\n{result.err}"


@pytest.mark.parametrize("page", WITH_EXAMPLES, ids=lambda page: page.name)
def test_the_examples_run(page, workspace, need):
    if "verilog" in page.read_text():
        need("verilator")
    np.save("samples.npy", X)
    blocks, scope = re.findall(r"(?ms)^```(\w+)\n(.*?)^```", page.read_text()), {}
    assert blocks
    for language, block in blocks:
        if language == "python":
            exec(compile(block, page.name, "exec"), scope)
        elif language == "sh":
            shell(block)
        elif language == "c":
            Path("example.c").write_text(block)
            includes = [f"-I{manifest.parent}" for manifest in Path().glob("*/manifest.json")]
            subprocess.run(
                [need("cc"), "-Wall", "-Werror", *includes, "-c", "example.c"], check=True
            )


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"(?s)```.*?```|`[^`\n]*`", "", page.read_text())
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", linked.read_text().lower())
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]
