"""A parsed source file. As under nvcc, device code sees `__CUDA_ARCH__` and host code does not."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property

from retrograde.frontend.architectures import DEFAULT, worth_reading
from retrograde.frontend.clang.headers import Sources
from retrograde.frontend.deduction import Open
from retrograde.frontend.environment import Environment, present_environment
from retrograde.frontend.readings import Reading
from retrograde.frontend.relevance import Relevance
from retrograde.frontend.source_file import normalise_text
from retrograde.ir.core import Entry
from retrograde.ir.types import VariableInfo


class Unit:
    def __init__(
        self,
        text: str,
        path: str,
        include_dirs: Sequence[str],
        defines: Mapping[str, str],
        environment: Environment | None = None,
        architecture: int = DEFAULT,
    ) -> None:
        defines = {"__CUDA_ARCH_LIST__": defines.get("__CUDA_ARCH__", str(architecture)), **defines}
        sources = Sources(normalise_text(text), path, include_dirs, defines, environment or present_environment())
        self.device = self.host = Reading(sources, architecture)
        if sources.code_with("__CUDA_ARCH__"):
            self.host = Reading(sources, None, self.device)
        readings = [self.device, *([self.host] if "host" in self.host.kinds() else [])]
        readings[-1].require_usable()
        parses = [reading.parse for reading in dict.fromkeys(readings)]
        self.dependencies = list(dict.fromkeys(path for parse in parses for path in parse.user_headers()))
        self.warnings = list(dict.fromkeys(warning for parse in parses for warning in parse.warnings()))
        self.findings, self.asked_nvcc = sources.findings, sources.asked_nvcc
        self.architectures = () if "__CUDA_ARCH__" in defines else worth_reading(sources.code_with("__CUDA_ARCH"))

    def architectures_for(self, name: str) -> tuple[int, ...]:
        """Those of `architectures` at which this function's meaning may change."""
        return self.architectures and worth_reading([self._relevance.text_for(name)])

    @cached_property
    def _relevance(self) -> Relevance:
        sources = self.device.parse.sources
        options = (f"#define {name} {value}" for name, value in sources.defines.items() if "__CUDA_ARCH" not in name)
        return Relevance([*sources.texts.values(), *options])

    def names(self) -> list[str]:
        on_device = self.device.names()
        only_on_host = set(self.host.names()).difference(on_device)
        return on_device + sorted(filter(self._is_of_host, only_on_host))

    def variables(self) -> list[VariableInfo]:
        return self.device.variables()

    def open_parameters(self, name: str) -> Open | None:
        return (self.host if self._is_of_host(name) else self.device).open_parameters(name)

    def lower(self, name: str, on_host: bool = False) -> Entry:
        """`on_host` picks the host's side of a `__host__ __device__` function."""
        if on_host or self._is_of_host(name):
            return self.host.lower(name)
        return self.device.lower(name)

    def _is_of_host(self, name: str) -> bool:
        """Macros often make a function `__device__` only where `__CUDA_ARCH__` is defined, so the device has a say."""
        if self.host is self.device:
            return False
        kinds = self.device.kinds(name)
        return kinds == {"host"} if kinds else "host" in self.host.kinds(name)
