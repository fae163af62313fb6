"""Nothing is lost."""

import errno
import itertools
import subprocess
import sys
from hashlib import sha256
from pathlib import Path

import pytest
from product import cli, contents

from fpgaexpr import Error
from fpgaexpr.folder.manifest_file import read_manifest
from fpgaexpr.folder.writer import write_folder

OLD = {"a.c": "old a", "rtl/b.v": "old b", "gone/c.v": "old c"}
NEW = {"a.c": "new a", "rtl/b.v": "new b", "sim/d.py": "new d"}


@pytest.fixture
def out(tmp_path):
    write_folder(tmp_path / "out", OLD)
    return tmp_path / "out"


def test_rewriting_removes_stale_files_and_keeps_the_users(out, tmp_path):
    (out / "rtl/mine.v").write_text("mine")
    write_folder(out, NEW)
    write_folder(tmp_path / "fresh", NEW)
    assert contents(out) == contents(tmp_path / "fresh") | {"rtl/mine.v": b"mine"}


def test_an_edited_file_that_is_no_longer_generated_stays(out):
    (out / "gone/c.v").write_text("edited")
    write_folder(out, NEW)
    assert (out / "gone/c.v").read_text() == "edited"


@pytest.mark.parametrize("name", ["a.c", "rtl/b.v", "sim/d.py", "sim"])
def test_the_users_work_is_replaced_only_by_force(out, name):
    (out / name).parent.mkdir(exist_ok=True)
    (out / name).write_text("mine")
    before = contents(out)
    with pytest.raises(Error, match=name):
        write_folder(out, NEW)
    assert contents(out) == before
    write_folder(out, NEW, force=True)
    assert all((out / file).read_text() == text for file, text in NEW.items())


def test_nothing_is_written_through_a_link(out, tmp_path):
    (tmp_path / "elsewhere").mkdir()
    (out / "sim").symlink_to(tmp_path / "elsewhere")
    with pytest.raises(Error, match="sim"):
        write_folder(out, NEW)
    write_folder(out, NEW, force=True)
    assert contents(tmp_path / "elsewhere") == {}


def test_checksums_reach_nothing_outside_the_folder(out, tmp_path):
    (tmp_path / "precious").write_text("old a")
    listing = out / "fpgaexpr.sha256"
    listing.write_text(listing.read_text() + listing.read_text()[:66] + "../precious\n")
    write_folder(out, NEW)
    assert (tmp_path / "precious").exists()


@pytest.mark.parametrize("folder", ["out", "new/deep"])
@pytest.mark.parametrize("fault", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left")])
def test_a_failure_at_any_moment_changes_nothing(out, tmp_path, monkeypatch, folder, fault):
    before = contents(tmp_path)
    for moment in itertools.count():
        calls = itertools.count()

        def failing(method, calls=calls, moment=moment):
            def call(*args, **options):
                result = method(*args, **options)
                if next(calls) == moment:
                    raise fault
                return result

            return call

        with monkeypatch.context() as patch:
            for name in ("write_bytes", "rename"):
                patch.setattr(Path, name, failing(getattr(Path, name)))
            patch.setattr("fpgaexpr.folder.writer.sha256", failing(sha256))  # once a file
            try:
                write_folder(tmp_path / folder, NEW)
                break
            except (KeyboardInterrupt, Error) as error:
                assert isinstance(error, KeyboardInterrupt) or "No space left" in str(error)
        assert contents(tmp_path) == before
    assert moment >= 6


@pytest.mark.parametrize("force", [[], ["--force"]])
def test_somebody_elses_folder_is_refused(workspace, force):
    (workspace / "manifest.json").write_text('{"format": 1}')
    before = contents(workspace)
    status, _, err = cli("compile", "net.onnx", "--target", "c", "-o", ".", *force)
    assert (status, contents(workspace)) == (2, before)
    assert "fpgaexpr did not write it" in err


def test_compiling_twice_gives_the_same_bytes(workspace):
    for folder in ("a", "b", "b"):
        command = "compile net.onnx --target c --number int8 --samples x.npy -o"
        assert cli(*command.split(), folder).status == 0
    assert contents(workspace / "a") == contents(workspace / "b")


def test_an_empty_git_repository_is_an_empty_folder(tmp_path):
    subprocess.run(["git", "init", "--quiet", tmp_path], check=True)
    write_folder(tmp_path, {"a.c": "a"})
    assert (tmp_path / "a.c").read_text() == "a" and (tmp_path / ".git/HEAD").exists()


@pytest.mark.parametrize("renames", range(8))
def test_a_write_that_is_killed_is_mended_by_the_next(tmp_path, renames):
    write_folder(tmp_path, {"a.c": "first", "b.c": "first", "gone.c": "first"})
    (tmp_path / "notes.txt").write_text("mine")
    script = f"""
import os, pathlib
from fpgaexpr.folder.writer import write_folder
from fpgaexpr.folder.manifest_file import read_manifest
left, rename = iter(range({renames})), pathlib.Path.rename
pathlib.Path.rename = lambda *p: rename(*p) if next(left, None) is not None else os._exit(9)
write_folder(pathlib.Path({str(tmp_path)!r}), dict.fromkeys(["a.c", "b.c", "new.c"], "second"))
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 9
    with pytest.raises(Error, match="did not finish"):
        read_manifest(tmp_path)
    write_folder(tmp_path, {"a.c": "third"})
    left = {path.name: path.read_text() for path in tmp_path.iterdir() if path.suffix != ".sha256"}
    assert left == {"a.c": "third", "notes.txt": "mine"}
