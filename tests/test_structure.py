"""Rules that keep the source easy to extend. `./run lint` checks the order of the packages."""

import ast
import re
from collections import Counter
from pathlib import Path

import grimp
import networkx as nx
import pytest

from fpgaexpr.device.cpu import CPUS
from fpgaexpr.request import TARGETS

ROOT = Path(__file__).parents[1]
SOURCES = {
    path.relative_to(ROOT).as_posix(): path.read_text()
    for path in ROOT.glob("fpgaexpr/**/*")
    if path.suffix in (".py", ".j2", ".html")
}
TREES = {name: ast.parse(text) for name, text in SOURCES.items() if name.endswith(".py")}


def files_with(pattern):
    return sorted(name for name, text in SOURCES.items() if re.search(pattern, text))


def test_no_modules_import_each_other_in_a_circle():
    found = grimp.build_graph("fpgaexpr", cache_dir=None)
    graph = nx.DiGraph(
        (module, imported)
        for module in found.modules
        for imported in found.find_modules_directly_imported_by(module)
    )
    assert [group for group in nx.strongly_connected_components(graph) if len(group) > 1] == []


def test_each_public_class_has_a_name_of_its_own():
    classes = (node for tree in TREES.values() for node in tree.body)
    names = Counter(node.name for node in classes if isinstance(node, ast.ClassDef))
    # `fpgaexpr.Program` is the user's handle on an `ir.Program`.
    assert [name for name, uses in names.items() if uses > 1 and name[0] != "_"] == ["Program"]


@pytest.mark.parametrize("name", CPUS)
def test_a_processors_name_stands_in_few_files(name):
    # "host" is also a plain word, so only the string counts.
    found = files_with('"host"' if name == "host" else rf"(?<![\w/.-]){name}(?![\w/.-])")
    assert 1 <= len(found) <= 4, found


def test_a_targets_name_is_tested_or_looked_up_in_few_files():
    names = "|".join(TARGETS)
    compared = files_with(rf"(==|!=|\bin) *[(\[{{]?[\"']({names})[\"']")
    tabulated = files_with(r"[\"']verilog[\"']")  # any table of the targets has this one
    assert 1 <= len({*compared, *tabulated} - {"fpgaexpr/toolchain/compilers.py"}) <= 3


def test_the_manifest_is_read_as_a_record():
    generated = ["fpgaexpr/boards/templates/pynq.py.j2", "fpgaexpr/targets/formula/bench.py"]
    # Those two run in the user's folder, where fpgaexpr need not be installed.
    assert {*files_with(r"manifest(\[[\"']|\.get\()")} <= {*generated}


def test_every_docstring_starts_and_ends_as_a_sentence_does():
    kinds = ast.Module | ast.ClassDef | ast.FunctionDef
    faulty = [
        (name, text)
        for name, tree in TREES.items()
        for node in ast.walk(tree)
        if isinstance(node, kinds) and (text := ast.get_docstring(node))
        if re.match(r"(Of|For|With|As|From|In|On|To|By|At|Per)\b[^,.:]*[.;:]", text)
        or not re.search(r"[.:?]", text)
    ]
    assert faulty == []


@pytest.mark.parametrize(("folder", "other"), [("tests", "benchmarks"), ("benchmarks", "tests")])
def test_tests_and_benchmarks_never_import_each_other(folder, other):
    for path in ROOT.glob(f"{folder}/**/*.py"):
        assert not re.search(rf"(?m)^ *(from|import) {other}\b", path.read_text()), path
