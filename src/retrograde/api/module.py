"""Loading CUDA source, launching its kernels and calling its functions."""

from __future__ import annotations

import operator
import os
import re
from collections.abc import Iterable, Mapping
from typing import Any

from retrograde.dispatch.arguments import mismatch
from retrograde.dispatch.fast_path import WarmCalls
from retrograde.dispatch.functions import Callee, Instantiation, Library
from retrograde.dispatch.launching import launch_shape, stream_handle
from retrograde.dispatch.objects import encode
from retrograde.errors import ArgumentError, Error
from retrograde.frontend.environment import absolute
from retrograde.frontend.source_file import normalise_text, read_source
from retrograde.host_ad.placement import require_no_device
from retrograde.host_ad.programs import HostProgram
from retrograde.plan.request import Request
from retrograde.runtime.device import CPU, device_name
from retrograde.suggestions import suggestion

Path = str | os.PathLike[str]

_MACRO = re.compile(r"[A-Za-z_]\w*(\([\w, .]*\))?", re.ASCII)


class UnknownName(Error, AttributeError):
    """Also an AttributeError, so that `hasattr` works on a module."""


def load(
    path: Path,
    *,
    include_dirs: Iterable[Path] = (),
    defines: Mapping[str, object] | None = None,
    fast_math: bool = False,
) -> Module:
    """Read a CUDA file. `include_dirs`, `defines` and `fast_math` are nvcc's -I, -D and --use_fast_math."""
    if not isinstance(path, str | os.PathLike):
        raise mismatch("rg.load", "a file's path", path)
    if "\n" in str(path) and not os.path.exists(path):
        raise ArgumentError("rg.load needs a file's path, got text: use rg.compile for source text")
    return _module(read_source(path), absolute(path), include_dirs, defines, fast_math)


def compile(
    source: str,
    *,
    include_dirs: Iterable[Path] = (),
    defines: Mapping[str, object] | None = None,
    fast_math: bool = False,
) -> Module:
    """As `load`, for CUDA source in a string."""
    if not isinstance(source, str):
        raise mismatch("rg.compile", "source text in a str (rg.load takes a path)", source)
    if re.fullmatch(r"[^\n;{}#]+\.(cu|cuh|h|hpp|cpp)", source):
        raise ArgumentError(f"rg.compile needs source text, got the path {source!r}: use rg.load for a file")
    if re.search("[\0\ud800-\udfff]", source):
        raise ArgumentError("rg.compile needs source text, got a string with a null character or a lone surrogate")
    return _module(normalise_text(source), "<source>", include_dirs, defines, fast_math)


def _module(text: str, path: str, include_dirs: Any, defines: Any, fast_math: bool) -> Module:
    return Module(Library.load(text, path, checked_folders(include_dirs), checked_macros(defines), bool(fast_math)))


def checked_folders(include_dirs: Any) -> list[str]:
    given = [include_dirs] if isinstance(include_dirs, str | os.PathLike) else include_dirs or ()
    folders = list(given) if isinstance(given, Iterable) else [given]
    for folder in folders:
        if not isinstance(folder, str | os.PathLike) or not os.path.isdir(folder):
            raise ArgumentError(f"include_dirs needs a list of folders, but {folder!r} is not one")
    return [absolute(folder) for folder in folders]


def checked_macros(defines: Any) -> dict[str, str]:
    if not isinstance(defines, Mapping | None):
        raise mismatch("defines", "a dict of macros' names and values", defines)
    macros = {}
    for name, value in (defines or {}).items():
        text = "1" if value is None else str(int(value) if isinstance(value, bool) else value)
        if not isinstance(name, str) or not _MACRO.fullmatch(name):
            raise ArgumentError(f"defines needs macros' names as its keys, got {name!r}")
        if not text.replace("\t", " ").isprintable() or text.rstrip().endswith("\\"):
            raise ArgumentError(f"defines needs a value on one line for {name}, got {text!r}")
        macros[name] = text
    return macros


class Module:
    """A source's functions, as `module.k` or `module["ns::k<float, 4>"]`. `module["name"] = x` sets a variable."""

    def __init__(self, library: Library) -> None:
        self._rg_library = library  # the prefix keeps these apart from the source's names
        self._rg_routines: dict[str, Kernel | DeviceFunction] = {}

    def __getitem__(self, name: str) -> Any:
        if not isinstance(name, str):
            raise mismatch("module[...]", "a function's name", name)
        if name not in self._rg_routines:
            target = Callee(self._rg_library, name)
            self._rg_routines.setdefault(name, Kernel(target) if target.kind == "kernel" else DeviceFunction(target))
        return self._rg_routines[name]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_rg_"):  # as while being copied
            raise AttributeError(name)
        if name not in dir(self):
            raise UnknownName(f"{self._rg_library.source.path} has no function '{name}'{suggestion(name, dir(self))}")
        self.__dict__[name] = routine = self[name]
        return routine

    def __setattr__(self, name: str, value: object) -> None:
        if not name.startswith("_rg_"):
            raise UnknownName(f'a module\'s attributes cannot be set; set a variable with module["{name}"] = value')
        self.__dict__[name] = value

    def __setitem__(self, name: str, value: object) -> None:
        source = self._rg_library.source
        matches = [one for one in source.variables if one.name == name]
        matches = matches or [one for one in source.variables if one.name.endswith(f"::{name}")]
        if len(matches) != 1:
            advice = suggestion(str(name), [one.name for one in matches or source.variables])
            raise Error(f"{source.path} has no __constant__ or __device__ variable {name!r} that can be set{advice}")
        (variable,) = matches
        self._rg_library.set_variable(variable, encode(variable.name, variable.type, value), value)

    def __reduce__(self) -> tuple[Any, ...]:
        return Module, (self._rg_library,)

    def __dir__(self) -> list[str]:
        return sorted({name.rpartition("::")[2] for name in self._rg_library.source.names})

    def __repr__(self) -> str:
        return f"<retrograde module {self._rg_library.source.path}: {', '.join(self._rg_library.source.names)}>"


def library_of(module: Module) -> Library:
    return module._rg_library


class Routine:
    """A function of a module. The other front doors reach its `Callee` through `target_of`."""

    def __init__(self, target: Callee) -> None:
        self._target = target

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, (Module(self._target.library), self._target.name)

    def __repr__(self) -> str:
        kind = "kernel" if self._target.kind == "kernel" else "function"
        return f"<{kind} {self._target.name}({', '.join(self._target.parameter_names)})>"


def target_of(routine: object, caller: str) -> Callee:
    if not isinstance(routine, Routine):
        raise mismatch(caller, "a function of a module, such as rg.load(path).name", routine)
    return routine._target


class Kernel(Routine):
    """A `__global__` function."""

    def __init__(self, target: Callee) -> None:
        super().__init__(target)
        self._warm = WarmCalls()

    def launch(
        self, grid: Any, block: Any, /, *args: Any, shared_mem: int = 0, stream: Any = None, check: bool = False
    ) -> None:
        """Run the kernel where its arrays are. `check` reports races and bad accesses, on the CPU."""
        items, stream = (*args, grid, block, shared_mem), stream_handle(stream)
        if not check and self._warm.repeat(items, stream) is not None:
            return
        shape, function = launch_shape(grid, block, shared_mem), self._target.resolve(args)
        call = function.bind(args, stream)
        if check and call.device != CPU:
            raise ArgumentError(
                f"check=True runs on the CPU, but the arrays are on {device_name(call.device)}: pass host arrays"
            )
        if 0 not in shape[0]:
            function.launch(shape, call, bool(check))
        if function.is_flat and not check:
            self._warm.remember(items, call, {})

    def __call__(self, *args: Any, **options: Any) -> None:
        name = self._target.name
        raise ArgumentError(f"{name} is a kernel, so it needs a launch shape: {name}.launch(grid, block, *args)")


class DeviceFunction(Routine):
    """A `__device__` or host function."""

    def __init__(self, target: Callee) -> None:
        super().__init__(target)
        self._programs: dict[Instantiation, HostProgram] = {}

    def __call__(self, *args: Any, device: Any = None) -> Any:
        """Call it on one thread, where its arrays are. `device` says where a host function's launches run."""
        function = self._target.resolve(args)
        if function.signature.is_program:
            if function not in self._programs:
                self._programs[function] = HostProgram(function, frozenset(), Request(()), -1)
            return self._programs[function].run(args, (), device)
        require_no_device(function, device)
        return function.call(function.bind(args))

    def __getattr__(self, name: str) -> Any:
        if name == "launch":
            raise UnknownName(f"{self._target.name} is not a kernel, so it has no launch: call it with its arguments")
        raise AttributeError(name)
