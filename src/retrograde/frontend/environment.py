"""What decides a source's meaning besides its text and options: the working folder, search paths, files and nvcc."""

from __future__ import annotations

import hashlib
import os
import re
import shutil
from typing import NamedTuple

_NVCC_VARIABLES = ("NVCC_CCBIN", "NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS")


class Environment(NamedTuple):
    folder: str
    include_dirs: tuple[str, ...]  # searched after the user's own
    system_dirs: tuple[str, ...]  # searched last
    nvcc: tuple[str, ...]  # the command, with its options; empty if there is none

    def nvcc_stamp(self) -> object:
        """Changes with nvcc or the host's compiler."""
        programs = filter(None, (*self.nvcc[:1], shutil.which("gcc")))
        found = [(os.path.realpath(path), os.stat(path).st_mtime_ns) for path in programs if os.path.exists(path)]
        return self.nvcc, found, [os.environ.get(name) for name in _NVCC_VARIABLES]


def present_environment() -> Environment:
    try:
        folder = os.getcwd()
    except FileNotFoundError:  # it has been deleted, so nothing is found there
        folder = os.devnull
    include_dirs, system_dirs = (
        tuple(absolute(os.path.join(folder, part)) for part in value.split(os.pathsep)) if value else ()
        for value in map(os.environ.get, ("CPATH", "CPLUS_INCLUDE_PATH"))
    )
    nvcc = shutil.which(os.environ.get("NVCC") or "nvcc")
    return Environment(folder, include_dirs, system_dirs, (absolute(nvcc),) if nvcc else ())


def absolute(path: str | os.PathLike[str]) -> str:
    """Unlike `abspath`, it knows that `link/..` is the parent of where the link leads."""
    parts = os.fspath(path).split(os.sep)
    through = max((at + 1 for at, part in enumerate(parts) if part == ".."), default=0)
    return os.path.abspath(
        os.path.join(os.path.realpath(os.sep.join(parts[:through])), *parts[through:]) if through else path
    )


class Lookup(NamedTuple):
    """A place at which the parser looks for a header. `folder` is empty for the working folder."""

    folder: str
    name: str
    as_on_windows: bool = False

    def place(self, environment: Environment) -> str:
        return os.path.join(self.folder or environment.folder, self.name)

    def find(self, environment: Environment) -> str | None:
        path = self.place(environment)
        if self.as_on_windows:
            path = self.folder or environment.folder
            for part in self.name.replace("\\", "/").split("/"):
                path = os.path.join(path, _in_any_case(path, part))
        return absolute(path) if os.path.isfile(path) else None

    def identify(self, environment: Environment) -> tuple[str, str] | None:
        """The real path and the hash of what is there."""
        if (path := self.find(environment)) is None:
            return None
        try:
            with open(path, "rb") as file:
                return os.path.realpath(path), hashlib.file_digest(file, "sha256").hexdigest()
        except OSError as error:
            return os.path.realpath(path), str(error)


Findings = dict[Lookup, tuple[str, str] | None]


def _in_any_case(folder: str, name: str) -> str:
    """`name` itself, unless just one entry of the folder has its letters. Those that could not be decoded match any."""
    pattern = re.sub("\ufffd+", r"[^\\0-\\x7f]+", re.escape(name.casefold()))
    try:
        alike = [entry for entry in os.listdir(folder) if re.fullmatch(pattern, entry.casefold())]
    except OSError:
        return name
    return alike[0] if len(alike) == 1 else name
