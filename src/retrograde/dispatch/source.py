"""A module's source. It is parsed only when the disk cache lacks an answer, so a warm start never imports clang."""

from __future__ import annotations

import copy
import hashlib
import importlib.util
import os
import threading
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from retrograde.errors import Error
from retrograde.frontend.architectures import DEFAULT
from retrograde.frontend.environment import Environment, Findings, present_environment
from retrograde.ir.types import VariableInfo
from retrograde.limits import delaying_forks
from retrograde.runtime import cache
from retrograde.runtime.cuda.driver import first_architecture

if TYPE_CHECKING:
    from retrograde.frontend.unit import Unit

T = TypeVar("T")

_CALLS_FROM_THE_USER = 5


class _Index(NamedTuple):
    findings: Findings
    nvcc: object  # its stamp, if its macros matter
    names: list[str]
    variables: list[VariableInfo]
    warnings: list[str]
    architectures: tuple[int, ...]  # those worth reading it for, if it tells GPUs apart


def _parser_stamp() -> object:
    spec = importlib.util.find_spec("clang")
    return [os.stat(folder).st_mtime_ns for folder in spec.submodule_search_locations or ()] if spec else None


class Source:
    def __init__(
        self,
        text: str,
        path: str,
        include_dirs: list[str],
        defines: dict[str, str],
        environment: Environment | None = None,
    ) -> None:
        """It is read for the first GPU, so the CPU runs what that would."""
        self.text, self.path, self.include_dirs, self.defines = text, path, include_dirs, defines
        self._environment = environment or present_environment()
        self._lock = threading.RLock()
        self._siblings = {DEFAULT: self}
        self._read(DEFAULT)
        self._headers = sorted({(lookup.name, found[1]) for lookup, found in self._findings.items() if found})
        self.fingerprint = self.fingerprint_with(defines)
        if self.architectures and (architecture := first_architecture() or DEFAULT) != DEFAULT:
            self._siblings = {architecture: self}
            self._read(architecture)
        for warning in self._warnings:
            warnings.warn(warning, stacklevel=_CALLS_FROM_THE_USER)

    def fingerprint_with(self, defines: dict[str, str]) -> str:
        """Unlike `digest`, this is the same wherever the files lie, on any machine and in any release."""
        return hashlib.sha256(ascii((self.text, sorted(defines.items()), self._headers)).encode()).hexdigest()[:24]

    def _read(self, architecture: int) -> None:
        self.architecture, environment = architecture, self._environment
        self._unit: Unit | None = None
        folders = self.include_dirs, environment.include_dirs, environment.system_dirs
        key = cache.digest("source", self.text, self.path, folders, self.defines, architecture, _parser_stamp())
        index: _Index | None = cache.fetch(key)
        if index is None or self._changed(index.findings) or (index.nvcc and index.nvcc != environment.nvcc_stamp()):
            with delaying_forks():
                unit = self._parse()
                nvcc = environment.nvcc_stamp() if unit.asked_nvcc else None
                names, variables = unit.names(), unit.variables()
            index = _Index(dict(unit.findings), nvcc, names, variables, unit.warnings, unit.architectures)
            cache.store(key, index)
        self._findings, nvcc, self.names, self.variables, self._warnings, self.architectures = index
        self.digest = cache.digest(key, self._findings, nvcc)

    def at(self, architecture: int) -> Source:
        """The same source as another GPU reads it. What would stop the compiler only there is an error."""
        with delaying_forks(), self._lock:
            if self.architectures and architecture not in self._siblings:
                self._require_unchanged()
                other = copy.copy(self)
                other._read(architecture)
                for warning in (warning for warning in other._warnings if warning not in self._warnings):
                    raise Error(warning.partition("\n")[0])
                self._siblings[architecture] = other
            return self._siblings.get(architecture, self)

    def _parse(self) -> Unit:
        if self._unit is None:
            from retrograde.frontend.unit import Unit

            options = self.include_dirs, self.defines, self._environment, self.architecture
            self._unit = Unit(self.text, self.path, *options)
        return self._unit

    def _require_unchanged(self) -> None:
        if changed := self._changed(self._findings):
            raise Error(f"{changed} has changed since {self.path} was loaded: load it again")

    def _changed(self, findings: Findings) -> str | None:
        changed = (lookup for lookup, found in findings.items() if lookup.identify(self._environment) != found)
        return next((lookup.place(self._environment) for lookup in changed), None)

    def ask(self, query: Callable[[Unit], T]) -> T:
        """Queries the parsed source, one thread at a time."""
        with delaying_forks(), self._lock:
            self._require_unchanged()
            answer = query(unit := self._parse())
            for lookup in unit.findings.keys() - self._findings.keys():  # clang reads CPATH for itself too
                raise Error(f"{lookup.name} was not found when {self.path} was loaded, and now is: load it again")
            return answer
