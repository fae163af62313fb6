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
    """An external program that is ready to run."""

    path: Path
    env: Mapping[str, str]  # the complete environment to run it with
    version: str


@dataclass(frozen=True)
class _Requirement:
    """Which copies of a tool will do, and where to fetch one."""

    oldest: str  # the earliest version that works
    package: str  # on conda-forge
    fetched: str  # a pattern for its name in that package's bin/
    helpers: tuple[str, ...] = ()  # without these on PATH, the user's copy cannot build


_REQUIREMENTS = {
    "verilator": _Requirement("5.036", "verilator>=5.036", "verilator", ("make", "c++")),
    "yosys": _Requirement("0.40", "yosys>=0.40", "yosys"),
    # conda-forge's Verilator brings a C++ compiler with it.
    "c++": _Requirement("7.0", "verilator>=5.036", "*-conda-*-c++"),
}
NAMES = tuple(_REQUIREMENTS)


def find(name: str) -> Tool:
    """Return one of the tools in `NAMES`, and fetch it first if it is not installed."""
    if (tool := installed(name)) is None:
        _fetch(name)
        tool = installed(name)
    if tool is None:
        raise Error(
            f"{name} was fetched into {_prefix(name)}, but does not run on this system",
            help=_install_advice(name),
        )
    return tool


def installed(name: str) -> Tool | None:
    """Return a recent enough copy on PATH, or else one fetched earlier, or else None."""
    requirement, prefix = _REQUIREMENTS[name], _prefix(name)
    candidates: list[tuple[Path, Path | None]] = []
    if (own := shutil.which(name)) and all(map(shutil.which, requirement.helpers)):
        candidates.append((Path(own), None))
    if _marker(prefix).exists():
        candidates += [(path, prefix) for path in (prefix / "bin").glob(requirement.fetched)]
    for path, home in candidates:
        version = _version(path, home)
        if _version_key(version) >= _version_key(requirement.oldest):
            return Tool(path, _environment(home), version)
    return None


def require_libpython() -> None:
    """Require Python's shared library, which cocotb loads and some installations omit."""
    from find_libpython import find_libpython

    if find_libpython() is None:
        raise Error(
            f"cocotb needs Python's shared library, and {sys.executable} has none",
            help="install libpython3 (on Debian, python3-dev), or use another Python",
        )


def cache_folder() -> Path:
    """Return the folder for fetched tools, which FPGAEXPR_CACHE can choose."""
    from platformdirs import user_cache_path

    return Path(os.environ.get(CACHE) or user_cache_path("fpgaexpr")).resolve()


def downloads_allowed() -> bool:
    return os.environ.get(NO_DOWNLOAD, "") in ("", "0")


def _prefix(name: str) -> Path:
    """Return the folder into which a tool's package is installed."""
    return cache_folder() / "tools" / _REQUIREMENTS[name].package.partition(">")[0]


def _marker(prefix: Path) -> Path:
    """Return the file that is written last, so that an interrupted download is not trusted."""
    return prefix / "complete"


def _environment(prefix: Path | None) -> dict[str, str]:
    """Return a tool's environment. Its PATH gains this Python's scripts, for `cocotb-config`.

    `prefix` is the folder of a fetched tool, whose own helpers then come first.
    """
    env, folders = dict(os.environ), [sysconfig.get_path("scripts"), *os.get_exec_path()]
    if prefix:
        env.pop("VERILATOR_ROOT", None)
        folders.insert(0, str(prefix / "bin"))
    return {**env, "PATH": os.pathsep.join(folders)}


@cache
def _version(path: Path, prefix: Path | None) -> str:
    """Return the major and minor version that a program reports, or "0" if it does not run."""
    try:
        banner = process.run([path, "--version"], env=_environment(prefix), timeout=60)
    except Error:
        return "0"
    found = re.search(r"\d+\.\d+", banner)
    return found[0] if found else "0"


def _version_key(version: str) -> list[int]:
    return [int(part) for part in version.split(".")]


def _install_advice(name: str) -> str:
    requirement = _REQUIREMENTS[name]
    beside = f", beside {' and '.join(requirement.helpers)}" if requirement.helpers else ""
    return f"put {name} {requirement.oldest} or newer on PATH{beside}"


def _fetch(name: str) -> None:
    """Install a tool into the cache, under a lock so that concurrent runs download it once."""
    from filelock import FileLock

    if not downloads_allowed():
        raise Error(
            f"no usable {name} was found, and {NO_DOWNLOAD} forbids fetching it",
            help=f"{_install_advice(name)}, or unset {NO_DOWNLOAD}",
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
    """Run fetch.py in its own process, which Ctrl-C ends at once and a notebook's loop allows."""
    print(f"Fetching {prefix.name} from conda-forge into {prefix}, once", file=sys.stderr)
    script = Path(__file__).with_name("fetch.py")
    command = [
        sys.executable,
        "-P",
        script,
        _REQUIREMENTS[name].package,
        prefix,
        cache_folder() / "conda",
    ]
    result = subprocess.run(list(map(str, command)), stdout=subprocess.PIPE, text=True)
    if result.returncode:
        raise Error(
            f"cannot fetch {name} from conda-forge: {result.stdout.strip()}",
            help=f"check the network and the space in {cache_folder()}, or {_install_advice(name)}",
        )
