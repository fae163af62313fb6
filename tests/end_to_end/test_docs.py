"""Check that the manual's examples run, and that its links lead somewhere.

The examples of one page run in order, in a folder that starts with net.onnx, net.tflite, x.npy
and samples.npy. A block marked `python` is executed, and one marked `c` is compiled. In a block
marked `sh`, the lines that call fpgaexpr are run; each must succeed, or exit with 1 if it starts
with `!`. Other blocks are not run, so commands that need a board or a vendor's tool are marked
`text`.
"""

import re
import shlex
import subprocess
from pathlib import Path

import numpy as np
import pytest
from product import X, cli

from fuzz.tflite_models import classifier

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
WITH_EXAMPLES = [page for page in PAGES if re.search("```(python|sh|c)\n", page.read_text())]


def page_id(page):
    return page.relative_to(ROOT).as_posix()


def run_commands(block):
    for line in block.replace("\\\n", " ").splitlines():
        command = line.removeprefix("! ")
        if command.startswith("fpgaexpr "):
            result = cli(*shlex.split(command, comments=True)[1:])
            expected = 1 if line.startswith("! ") else 0
            assert result.status == expected, f"{line}\n{result.err}"


def run_examples(page, need):
    """Run a page's examples in the working folder, which must be a `workspace`."""
    text = page.read_text()
    if "verilog" in text:
        need("verilator")
    np.save("samples.npy", X)
    classifier().save(Path("net.tflite"))
    blocks, scope = re.findall(r"(?ms)^```(\w+)\n(.*?)^```", text), {}
    assert blocks
    for language, block in blocks:
        if language == "python":
            exec(compile(block, page.name, "exec"), scope)
        elif language == "sh":
            run_commands(block)
        elif language == "c":
            Path("example.c").write_text(block)
            includes = [f"-I{manifest.parent}" for manifest in Path().glob("*/manifest.json")]
            subprocess.run(
                [need("cc"), "-Wall", "-Werror", *includes, "-c", "example.c"], check=True
            )


@pytest.mark.parametrize("page", WITH_EXAMPLES, ids=page_id)
def test_the_examples_run(page, workspace, need):
    run_examples(page, need)


def test_the_architecture_page_quotes_real_dumps(workspace):
    text = (ROOT / "docs/internals/architecture.md").read_text()
    program, command = re.findall(r"(?ms)^```(?:python|sh)\n(.*?)^```", text)[:2]
    exec(program, {})
    run_commands(command)
    dumped = "".join(path.read_text() for path in Path("phases").glob("*.txt"))
    quoted = re.findall(r"(?ms)^```dump\n(.*?)^```", text)
    assert len(quoted) >= 4
    for block in quoted:
        assert " ".join(block.split()) in " ".join(dumped.split())


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=page_id)
def test_links_lead_somewhere(page):
    prose = re.sub(r"(?s)```.*?```|`[^`\n]*`", "", page.read_text())
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", linked.read_text().lower())
            anchors = [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]
            assert anchor in anchors, f"{target}#{anchor}"


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page for page in map(page_id, PAGES[1:]) if f"]({page}" not in readme] == []
