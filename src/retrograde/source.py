"""A module's source. It is parsed only when the disk cache lacks an answer, so a warm start never imports clang."""

from __future__ import annotations

import importlib.util
import os
import threading
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from retrograde.environment import Findings, present_environment
from retrograde.errors import Error
from retrograde.ir.types import VariableInfo
from retrograde.runtime import cache

if TYPE_CHECKING:
    from retrograde.frontend import Unit

T = TypeVar("T")

_CALLS_FROM_THE_USER = 4


class _Index(NamedTuple):
    findings: Findings
    nvcc: object  # its stamp, if its macros matter
    names: list[str]
    variables: list[VariableInfo]
    warnings: list[str]


def _parser_stamp() -> object:
    spec = importlib.util.find_spec("clang")
    return [os.stat(folder).st_mtime_ns for folder in spec.submodule_search_locations or ()] if spec else None


class Source:
    def __init__(self, text: str, path: str, include_dirs: list[str], defines: dict[str, str]) -> None:
        self.text, self.path, self.include_dirs, self.defines = text, path, include_dirs, defines
        self._unit: Unit | None = None
        self._lock = threading.RLock()
        self._environment = environment = present_environment()
        folders = include_dirs, environment.include_dirs, environment.system_dirs
        key = cache.digest("source", text, path, folders, defines, _parser_stamp())
        index: _Index | None = cache.fetch(key)
        if index is None or self._changed(index.findings) or (index.nvcc and index.nvcc != environment.nvcc_stamp()):
            unit = self._parse()
            nvcc = environment.nvcc_stamp() if unit.asked_nvcc else None
            index = _Index(dict(unit.findings), nvcc, unit.names(), unit.variables(), unit.warnings)
            cache.store(key, index)
        self._findings, self.names, self.variables = index.findings, index.names, index.variables
        self.digest = cache.digest(key, index.findings, index.nvcc)
        for warning in index.warnings:
            warnings.warn(warning, stacklevel=_CALLS_FROM_THE_USER)

    def _parse(self) -> Unit:
        if self._unit is None:
            from retrograde.frontend import Unit

            self._unit = Unit(self.text, self.path, self.include_dirs, self.defines, self._environment)
        return self._unit

    def _changed(self, findings: Findings) -> str | None:
        changed = (lookup for lookup, found in findings.items() if lookup.identify(self._environment) != found)
        return next((lookup.place(self._environment) for lookup in changed), None)

    def ask(self, question: Callable[[Unit], T]) -> T:
        """Put a question to the parsed source, one thread at a time."""
        with self._lock:
            if changed := self._changed(self._findings):
                raise Error(f"{changed} has changed since {self.path} was loaded: load it again")
            answer = question(unit := self._parse())
            for lookup in unit.findings.keys() - self._findings.keys():  # clang reads CPATH for itself too
                raise Error(f"{lookup.name} was not found when {self.path} was loaded, and now is: load it again")
            return answer
