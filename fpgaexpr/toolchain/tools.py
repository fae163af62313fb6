"""Finds the hardware tools on PATH or, on first need, fetches them into the user's cache."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from ..errors import Error
from ..progress import step
from . import process

NO_DOWNLOAD = "FPGAEXPR_NO_DOWNLOAD"
CACHE = "FPGAEXPR_CACHE"


@dataclass(frozen=True)
class Tool:
    path: Path
    env: Mapping[str, str]  # the whole environment to run it with
    version: str


@dataclass(frozen=True)
class _Need:
    oldest: str
    package: str  # on conda-forge
    fetched: str  # a pattern for its name in that package's bin/
    helpers: tuple[str, ...] = ()  # without these on PATH, the user's copy cannot build


_NEEDS = {
    "verilator": _Need("5.036", "verilator>=5.036", "verilator", ("make", "c++")),
    "yosys": _Need("0.40", "yosys>=0.40", "yosys"),
    # conda-forge's Verilator brings a C++ compiler with it.
    "c++": _Need("7.0", "verilator>=5.036", "*-conda-*-c++"),
}
NAMES = tuple(_NEEDS)


def find(name: str) -> Tool:
    """One of `NAMES`, fetched if it is not there yet."""
    if (tool := installed(name)) is None:
        _fetch(name)
        tool = installed(name)
    if tool is None:
        raise Error(
            f"{name} was fetched into {_prefix(name)}, but does not run on this system",
            help=_install_it(name),
        )
    return tool


def installed(name: str) -> Tool | None:
    """A recent enough copy on PATH, or else one fetched earlier."""
    need, prefix = _NEEDS[name], _prefix(name)
    candidates: list[tuple[Path, Path | None]] = []
    if (own := shutil.which(name)) and all(map(shutil.which, need.helpers)):
        candidates.append((Path(own), None))
    if _marker(prefix).exists():
        candidates += [(path, prefix) for path in (prefix / "bin").glob(need.fetched)]
    for path, home in candidates:
        version = _version(path, home)
        if _numbers(version) >= _numbers(need.oldest):
            return Tool(path, _environment(home), version)
    return None


def require_libpython() -> None:
    """cocotb loads Python into the simulator, which takes a library that some installs omit."""
    from find_libpython import find_libpython

    if find_libpython() is None:
        raise Error(
            f"cocotb needs Python's shared library, and {sys.executable} has none",
            help="install libpython3 (on Debian, python3-dev), or use another Python",
        )


def cache_folder() -> Path:
    from platformdirs import user_cache_path

    return Path(os.environ.get(CACHE) or user_cache_path("fpgaexpr")).resolve()


def downloads_allowed() -> bool:
    return os.environ.get(NO_DOWNLOAD, "") in ("", "0")


def _prefix(name: str) -> Path:
    return cache_folder() / "tools" / _NEEDS[name].package.partition(">")[0]


def _marker(prefix: Path) -> Path:
    """Written last, so that an interrupted download is never taken for a tool."""
    return prefix / "complete"


def _environment(prefix: Path | None) -> dict[str, str]:
    """With this interpreter's scripts, `cocotb-config` among them, and a fetched tool's helpers."""
    env, folders = dict(os.environ), [sysconfig.get_path("scripts"), *os.get_exec_path()]
    if prefix:
        env.pop("VERILATOR_ROOT", None)
        folders.insert(0, str(prefix / "bin"))
    return {**env, "PATH": os.pathsep.join(folders)}


@cache
def _version(path: Path, prefix: Path | None) -> str:
    try:
        banner = process.run([path, "--version"], env=_environment(prefix), timeout=60)
    except Error:
        return "0"
    found = re.search(r"\d+\.\d+", banner)
    return found[0] if found else "0"


def _numbers(version: str) -> list[int]:
    return [int(part) for part in version.split(".")]


def _install_it(name: str) -> str:
    need = _NEEDS[name]
    beside = f", beside {' and '.join(need.helpers)}" if need.helpers else ""
    return f"put {name} {need.oldest} or newer on PATH{beside}"


def _fetch(name: str) -> None:
    from filelock import FileLock

    if not downloads_allowed():
        raise Error(
            f"no usable {name} was found, and {NO_DOWNLOAD} forbids fetching it",
            help=f"{_install_it(name)}, or unset {NO_DOWNLOAD}",
        )
    prefix = _prefix(name)
    try:
        prefix.parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(prefix.with_suffix(".lock"))
        with step(f"Waiting for the lock on {prefix}"):
            lock.acquire()
        try:
            if not _marker(prefix).exists():
                shutil.rmtree(prefix, ignore_errors=True)
                _download(name, prefix)
                _marker(prefix).touch()
        finally:
            lock.release()
    except OSError as error:
        raise Error(
            f"cannot fetch {name} into {prefix}: {error.strerror}",
            help=f"set {CACHE} to a folder with 3 GB free",
        ) from None


def _download(name: str, prefix: Path) -> None:
    """In a process of its own, which Ctrl-C ends at once and a notebook's event loop allows."""
    print(f"Fetching {prefix.name} from conda-forge into {prefix}, once", file=sys.stderr)
    script = Path(__file__).with_name("fetch.py")
    command = [sys.executable, "-P", script, _NEEDS[name].package, prefix, cache_folder() / "conda"]
    result = subprocess.run(list(map(str, command)), stdout=subprocess.PIPE, text=True)
    if result.returncode:
        raise Error(
            f"cannot fetch {name} from conda-forge: {result.stdout.strip()}",
            help=f"check the network and the space in {cache_folder()}, or {_install_it(name)}",
        )
