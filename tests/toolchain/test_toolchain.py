import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from fpgaexpr import Error, VerificationError
from fpgaexpr.toolchain import process, tools


def fake_tool(folder, name, banner):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / name).write_text(f"#!/bin/sh\necho '{banner}'\n")
    (folder / name).chmod(0o755)


@pytest.fixture
def bare(tmp_path, monkeypatch):
    """A machine with an empty cache, and only this folder on PATH."""
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setenv(tools.CACHE, str(tmp_path / "cache"))
    monkeypatch.delenv(tools.NO_DOWNLOAD, raising=False)
    return tmp_path / "bin"


@pytest.mark.parametrize(("version", "usable"), [("5.006", False), ("5.036", True)])
def test_verilator_on_path_must_be_recent(bare, version, usable):
    for name in ("verilator", "make", "c++"):
        fake_tool(bare, name, f"Verilator {version} 2025-04-27")
    assert (tools.installed("verilator") is not None) == usable


def test_downloads_can_be_forbidden(bare, monkeypatch):
    monkeypatch.setenv(tools.NO_DOWNLOAD, "1")
    with pytest.raises(Error, match=r"no usable yosys .* FPGAEXPR_NO_DOWNLOAD"):
        tools.find("yosys")


def test_a_failed_download_is_named_and_leaves_no_tool(bare, tmp_path, monkeypatch):
    (tmp_path / "rattler.py").write_text("def __getattr__(name): raise OSError('no route')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with pytest.raises(Error, match="cannot fetch yosys from conda-forge: no route"):
        tools.find("yosys")
    assert tools.installed("yosys") is None


def test_two_runs_share_one_download_and_ignore_an_interrupted_one(bare, monkeypatch):
    downloads = []

    def download(name, prefix):
        assert not prefix.exists()
        downloads.append(name)
        time.sleep(0.2)
        fake_tool(prefix / "bin", name, "Yosys 0.69")

    monkeypatch.setattr(tools, "_download", download)
    fake_tool(tools.cache_folder() / "tools/yosys/bin", "yosys", "Yosys 0.50")
    with ThreadPoolExecutor() as pool:
        versions = [tool.version for tool in pool.map(tools.find, ["yosys"] * 2)]
    assert (versions, downloads) == (["0.69"] * 2, ["yosys"])


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("import sys; sys.exit('the cause')", "the job failed with status 1\n  the cause"),
        ("import os; os.kill(os.getpid(), 9)", "the job crashed"),
    ],
)
def test_a_failing_program_is_a_failed_check(code, message):
    with pytest.raises(VerificationError, match=message):
        process.run([sys.executable, "-c", code], what="the job")


def test_a_hang_is_ended_with_its_children(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    reader = os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK)
    with pytest.raises(VerificationError, match="did not finish"):
        process.run(["sh", "-c", "sleep 600 >pipe & wait"], cwd=tmp_path, timeout=0.5)
    os.set_blocking(reader, True)
    assert os.read(reader, 1) == b""  # the end of the file: the child has let go of it
    os.close(reader)


def test_a_missing_program_is_named():
    with pytest.raises(Error, match="needs no-such-compiler") as raised:
        process.run(["no-such-compiler"])
    assert raised.value.exit_status == 2


def test_a_python_that_cocotb_cannot_load_is_named(monkeypatch):
    monkeypatch.setattr("find_libpython.find_libpython", lambda: None)
    with pytest.raises(Error, match="shared library"):
        tools.require_libpython()
