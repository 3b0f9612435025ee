"""A module's source. It is parsed only when the disk cache lacks an answer, so a warm start never imports clang."""

from __future__ import annotations

import hashlib
import importlib.util
import os
import re
import threading
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from retrograde.errors import Error
from retrograde.ir.types import VariableInfo
from retrograde.runtime import cache

if TYPE_CHECKING:
    from retrograde.frontend import Unit

T = TypeVar("T")

_INCLUDE = re.compile(rb'include\s*\(?\s*["<]([^">\n\0]+)[">]')


class _Index(NamedTuple):
    files: dict[str, str | None]  # the hash of each included file; None where one would be found if it existed
    names: list[str]
    variables: list[VariableInfo]


def _contents(path: str) -> bytes | None:
    try:
        with open(path, "rb") as file:
            return file.read()
    except OSError:
        return None


def _hash(path: str) -> str | None:
    contents = _contents(path) if os.path.isfile(path) else None
    return None if contents is None else hashlib.sha256(contents).hexdigest()


def _changed(files: dict[str, str | None]) -> str | None:
    return next((path for path, known in files.items() if _hash(path) != known), None)


def _parser_stamp() -> object:
    spec = importlib.util.find_spec("clang")
    return [os.stat(folder).st_mtime_ns for folder in spec.submodule_search_locations or ()] if spec else None


class Source:
    def __init__(self, text: str, path: str, include_dirs: list[str], defines: dict[str, str]) -> None:
        self.text, self.path, self.include_dirs, self.defines = text, path, include_dirs, defines
        self._unit: Unit | None = None
        self._lock = threading.RLock()
        key = cache.digest("source", text, path, include_dirs, defines, _parser_stamp())
        index: _Index | None = cache.fetch(key)
        if index is None or _changed(index.files):
            unit = self._parse()
            index = _Index(self._watch(unit.dependencies), unit.names(), unit.variables())
            cache.store(key, index)
        self._files, self.names, self.variables = index
        self.digest = cache.digest(key, self._files)

    def _parse(self) -> Unit:
        if self._unit is None:
            from retrograde.frontend import Unit

            self._unit = Unit(self.text, self.path, self.include_dirs, self.defines)
        return self._unit

    def _watch(self, included: Iterable[str]) -> dict[str, str | None]:
        """Each included file, and each place where a new file would take the place of one."""
        paths = [os.path.abspath(path) for path in included]
        texts = [(self.path, self.text.encode(errors="replace")), *((path, _contents(path) or b"") for path in paths)]
        for path, text in texts:
            for name in _INCLUDE.findall(text):
                folders = os.path.dirname(path), *self.include_dirs
                paths += [os.path.abspath(os.path.join(folder, os.fsdecode(name))) for folder in folders]
        return {path: _hash(path) for path in sorted(set(paths))}

    def ask(self, question: Callable[[Unit], T]) -> T:
        """Put a question to the parsed source, one thread at a time."""
        with self._lock:
            if changed := _changed(self._files):
                raise Error(f"{changed} has changed since {self.path} was loaded: load it again")
            return question(self._parse())
