"""An extension's files: each is translated by itself, as it would be compiled, and they are linked by their symbols."""

from __future__ import annotations

import functools
import traceback
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import torch

from retrograde.dispatch.functions import Instantiation, Library
from retrograde.errors import SourceError, Span
from retrograde.frameworks.torch.extension import cxx, devices, memory, tensors
from retrograde.frameworks.torch.extension.launches import WrapperKernel
from retrograde.frameworks.torch.extension.memory import DeviceVariable
from retrograde.frameworks.torch.extension.operations import aten
from retrograde.frameworks.torch.extension.tensors import DevicePointer, Storage
from retrograde.frontend.wrappers.records import Prototype, Translated
from retrograde.plan.request import Request
from retrograde.runtime import cache


class Keyword(NamedTuple):
    """`py::arg`."""

    name: str
    default: tuple[Any, ...] = ()  # it, if there is one


def _unrepeatable(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*values: Any) -> Any:
        devices.forbid_repeat()
        return function(*values)

    return call


class _Statics(dict[str, Any]):
    """The variables that last from one call to the next. The key of one that cannot change starts with `const`."""

    def __getitem__(self, key: str) -> Any:
        if not key.startswith("const "):
            devices.forbid_repeat()
        return super().__getitem__(key)


# What translated text may name.
_PRELUDE = {
    **{name: value for part in (cxx, devices, tensors, memory) for name, value in vars(part).items() if name[0] != "_"},
    **{"aten": aten, "partial": functools.partial, "Keyword": Keyword, "Prototype": Prototype},
    **{"is_deterministic": torch.are_deterministic_algorithms_enabled, "DTYPES": devices.DTYPES},
    **{name: _unrepeatable(getattr(cxx, name)) for name in ("environment", "print_formatted", "warn")},
}


class ExtensionFile:
    def __init__(
        self, library: Library, siblings: list[ExtensionFile], identity: str, options: Request, limit: int | None
    ) -> None:
        """`identity` is the same in every process that loads the same files with the same options."""
        self.library, self.siblings, self.identity = library, siblings, identity
        self.options, self.scratch_limit = options, limit
        self.kernels: dict[tuple[str, str], WrapperKernel] = {}
        self.exports: dict[str, Any] = {}
        self._statics = _Statics()
        self._variables: dict[str, DeviceVariable] = {}
        self._linked: dict[str, Any] = {}
        self.translated, self.names = self._run("")

    def _run(self, probe: str) -> tuple[Translated, dict[str, Any]]:
        """Defines the file's functions, or the instance of a template that `probe` names."""
        source = self.library.source

        def translate() -> Translated:
            from retrograde.frontend.wrappers.translation import translate

            return source.ask(lambda unit: translate(unit, probe))

        def refuse(number: int) -> NoReturn:
            raise SourceError(*translated.refusals[number])

        translated = cache.cached(("wrappers", source.digest, probe), translate)
        own = {"refuse": refuse, "linked": self._link, "variable": self._pointer_to, "statics": self._statics}
        names = {**_PRELUDE, **own, "kernel": functools.partial(self.kernel, probe), "__spans__": translated.spans}
        exec(compile(translated.text, f"<the wrappers of {source.path}>", "exec"), names)
        self.exports = {symbol: names[name] for symbol, name in translated.exports.items()} | self.exports
        return translated, names

    def kernel(self, probe: str, symbol: str, name: str) -> WrapperKernel:
        return self.kernels.setdefault((probe, symbol), WrapperKernel(self, probe, symbol, name))

    def _link(self, symbol: str, name: str, probe: str) -> Any:
        if symbol not in self._linked:
            owner = next((file for file in self.siblings if symbol in file.exports), None)
            if owner is None and probe:
                for file in (file for file in self.siblings if name in file.translated.templates):
                    file._run(probe)
                owner = next((file for file in self.siblings if symbol in file.exports), None)
            if owner is None:
                cause = f"'{name}' is declared, but none of the loaded files defines it with these parameters"
                raise SourceError(None, cause, "Add its file to the list. A compiled library cannot be called.")
            self._linked[symbol] = owner.exports[symbol]
        return self._linked[symbol]

    def _pointer_to(self, name: str, element: cxx.Element) -> DevicePointer:
        return DevicePointer(self._variable(name).storage(), 0, element)

    def _variable(self, name: str) -> DeviceVariable:
        if name not in self._variables:
            info = next((one for one in self.library.source.variables if one.name == name), None)
            if info is None:
                raise SourceError(None, f"'{name}' is not a device variable that this file defines")
            self._variables[name] = DeviceVariable(info)
        return self._variables[name]

    def variables_for(self, kernel: Instantiation) -> dict[str, Storage]:
        """Those that it writes, or that have been named before. The rest still have their first values."""
        used = zip(kernel.variables, kernel.signature.variables, strict=True)
        names = [one.name for at, one in used if one.name in self._variables or at in kernel.usage.written]
        return {name: self._variable(name).storage(is_launched=True) for name in names}


def place_of(error: BaseException) -> Span | None:
    """The user's line that was running."""
    frames = [(frame.f_globals.get("__spans__"), line) for frame, line in traceback.walk_tb(error.__traceback__)]
    return next(filter(None, (spans[line - 1] for spans, line in reversed(frames) if spans)), None)
