"""A module's functions as the front doors use them: from a name and a call's arguments to compiled plans."""

from __future__ import annotations

import copy
import functools
import pickle
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from retrograde.dispatch.arguments import Arguments, Binding
from retrograde.dispatch.launching import ONE_THREAD
from retrograde.dispatch.learned import Learned, learn
from retrograde.dispatch.objects import decode
from retrograde.dispatch.saving import FORMAT, changed_headers, register, require_format
from retrograde.dispatch.source import Source
from retrograde.dispatch.variables import Setting
from retrograde.errors import Error
from retrograde.frontend.deduction import ArgumentKind, Open
from retrograde.ir.types import BOOL, F64, I32, I64, PointerType, Scalar, Signature, VariableInfo, size_of
from retrograde.limits import compilation
from retrograde.plan.plan import LaunchShape, Plan
from retrograde.plan.request import Usage
from retrograde.runtime import cache
from retrograde.runtime.arrays.views import SCALARS, dtype_name, view
from retrograde.runtime.cuda import driver
from retrograde.runtime.device import CPU, get_device
from retrograde.runtime.executor import Executable
from retrograde.runtime.memo import unlocked_cached_property

if TYPE_CHECKING:
    from retrograde.frontend.unit import Unit
    from retrograde.ir.core import Entry

T = TypeVar("T")

_unpickled: Callable[[bytes], Entry] = compilation(pickle.loads)


class Instantiation:
    """One function, with all its template arguments known."""

    def __init__(self, library: Library, name: str, derived: tuple[object, ...] = ()) -> None:
        """`derived` tells apart the functions that a subclass makes from the one in the source."""
        self.library, self.name = library, name
        self._lowered = b""  # its IR, pickled: each compilation changes a copy
        self._executables: dict[tuple[int, bool], Executable] = {}
        self.fast_math = library.fast_math
        self.digest = cache.digest(library.source.digest, name, self.fast_math, *derived)
        self.signature = signature = cache.cached(("signature", self.digest), self._find_signature)
        self.bind, flat = Binding(signature).bind, signature.leaves()
        self.labels = [*(leaf.path for leaf in flat), *(variable.name for variable in signature.variables)]
        self.variables = range(len(flat), len(self.labels))  # their positions among the flattened arguments
        self.pointers = [at for at, leaf in enumerate(flat) if isinstance(leaf.type, PointerType)]
        self.integers = [at for at, leaf in enumerate(flat) if isinstance(leaf.type, Scalar) and not leaf.type.is_float]
        simple = all(isinstance(parameter.type, Scalar | PointerType) for parameter in signature.parameters)
        self.is_flat = simple and not signature.variables  # its values are its arguments, one for one

    def _find_signature(self) -> Signature:
        return self.lower().signature

    def lower(self) -> Entry:
        """Fresh IR, which the caller may change."""
        return _unpickled(self._lowered or self.library.source.ask(self._pickled))

    def _pickled(self, unit: Unit) -> bytes:
        self._lowered = compilation(pickle.dumps)(unit.lower(self.name))
        return self._lowered

    def at(self, architecture: int) -> Instantiation:
        """This function as another GPU reads it. Its arguments are bound as they are for this one."""
        library = self.library.at(architecture)
        if library is self.library:
            return self
        twin = copy.copy(self)
        vars(twin).update(
            {name: one.at(architecture) for name, one in vars(self).items() if isinstance(one, Instantiation)}
        )
        vars(twin).pop("usage", None)
        twin.library, twin._lowered, twin._executables = library, b"", {}
        twin.digest = cache.digest(self.digest, library.source.digest)
        twin.signature = cache.cached(("signature", twin.digest), twin._find_signature)
        return twin

    def on(self, device: int) -> Instantiation:
        """The function whose code is to run there."""
        if device == CPU or not self.library.source.architectures:
            return self
        twin = self.at(driver.architecture_of(device))
        if twin.signature != self.signature or (not self.signature.is_program and twin.usage != self.usage):
            raise self.read_for_another_gpu(device)
        return twin

    def read_for_another_gpu(self, device: int) -> Error:
        return Error(
            f"{self.name} differs too much between GPU 0 and GPU {device}, by __CUDA_ARCH__, to run on both. "
            f"Load it again with defines={{'__CUDA_ARCH__': {driver.architecture_of(device)}}}"
        )

    def cached(self, parts: tuple[object, ...], build: Callable[[Entry], T]) -> T:
        """What `build` makes of this function's IR, from the disk cache if it was made before for these `parts`."""
        return cache.cached((self.digest, parts), lambda: build(self.lower()))

    @unlocked_cached_property
    def usage(self) -> Usage:
        """Which arguments it reads and writes."""
        return self.cached(("usage",), _find_usage)

    def settings(self) -> list[Setting]:
        """The present value of each of `signature.variables`. Later changes do not reach it."""
        known, settings = self.library.settings, []
        for at, variable in zip(self.variables, self.signature.variables, strict=True):
            name = variable.name
            settings.append(known.get(name) or known.setdefault(name, Setting(variable.initial, variable.is_constant)))
            if settings[-1].is_constant and (self.signature.is_program or at in self.usage.written):
                settings[-1].allow_writes()
        return settings

    def place_variables(self, call: Arguments) -> None:
        """Gives the call their addresses, once its device is known."""
        if self.variables:
            call.settings = settings = self.settings()
            for at, setting in zip(self.variables, settings, strict=True):
                call.values[at], call.sizes[at] = setting.address(call.device, call.stream), len(setting.data)

    def forward(self, device: int, checked: bool = False) -> Executable:
        """The function itself: a kernel's launch, or another function's call on one thread."""
        executable = self._executables.get((device, checked))
        if executable is None:
            plan = self.on(device).cached(("forward", checked), lambda entry: self._compile(entry, checked))
            executable = self._executables[device, checked] = Executable(plan, device)
        return executable

    def launch(self, shape: LaunchShape, call: Arguments, checked: bool = False) -> None:
        executable = self.forward(call.device, checked)
        call.note_writes(executable.written)
        self.place_variables(call)
        call.run(executable.specialised(shape, call.values, call.sizes))

    def call(self, call: Arguments) -> Any:
        """Run a function that is not a kernel, and give its result."""
        result = self.signature.result
        if result is None:
            self.launch(ONE_THREAD, call)
            return None
        with call.scratch(len(self.labels), size_of(result) or 1) as address:
            self.launch(ONE_THREAD, call)
            return decode(result, get_device(call.device).read(address, size_of(result), call.stream))

    def _compile(self, entry: Entry, checked: bool) -> Plan:
        from retrograde.compiler.driver import compile_call, compile_launch

        if self.signature.kind == "kernel":
            return compile_launch(entry, fast_math=self.fast_math, checked=checked)
        return compile_call(entry, fast_math=self.fast_math)


def _find_usage(entry: Entry) -> Usage:
    from retrograde.compiler.driver import find_usage

    return find_usage(entry)


class Callee:
    """What a name picks: one function (`fixed`), or a template or overloads that each call chooses from (`open`)."""

    def __init__(self, library: Library, name: str) -> None:
        self.library, self.name = library, name
        source = library.source
        self.open: Open | None = cache.cached(
            ("open", source.digest, name), lambda: source.ask(lambda unit: unit.open_parameters(name))
        )
        self.fixed: Instantiation | None = None
        self._chosen: dict[tuple[ArgumentKind, ...], Instantiation] = {}
        if self.open is None:
            self.fixed = library.function(name)
            self.kind = self.fixed.signature.kind
            self.parameter_names = tuple(parameter.name for parameter in self.fixed.signature.parameters)
        else:
            self.kind, self.parameter_names = self.open.kind, self.open.parameter_names

    def fixed_as(self, function: Instantiation) -> Callee:
        """One that always picks `function`, which is derived from one that this picks."""
        other = copy.copy(self)
        other.open, other.fixed = None, function
        other.parameter_names = tuple(parameter.name for parameter in function.signature.parameters)
        return other

    def resolve(self, arguments: Sequence[object]) -> Instantiation:
        return self.fixed or self.resolve_kinds(tuple(map(kind_of, arguments)))

    def resolve_kinds(self, kinds: tuple[ArgumentKind, ...]) -> Instantiation:
        function = self.fixed or self._chosen.get(kinds)
        if function is None:
            assert self.open is not None
            function = self._chosen[kinds] = self.library.function(self.open.resolve(kinds))
        return function


class DerivedCallee(Callee):
    """What `derive` makes of each function that `inner` picks. It has `inner`'s parameters, and others among them."""

    def __init__(
        self, inner: Callee, parameter_names: Sequence[str], derive: Callable[[Instantiation], Instantiation]
    ) -> None:
        self.library, self.name, self.kind, self.open = inner.library, inner.name, inner.kind, inner.open
        self.parameter_names, self._inner, self._derive = tuple(parameter_names), inner, functools.cache(derive)
        self.fixed = inner.fixed and self._derive(inner.fixed)

    def resolve_kinds(self, kinds: tuple[ArgumentKind, ...]) -> Instantiation:
        if self.fixed:
            return self.fixed
        own = tuple(kinds[self.parameter_names.index(name)] for name in self._inner.parameter_names)
        return self._derive(self._inner.resolve_kinds(own))


class Library:
    """All that a module holds."""

    def __init__(self, source: Source, fast_math: bool) -> None:
        self.source, self.fast_math = source, fast_math
        self.settings: dict[str, Setting] = {}
        self.before_setting: set[Callable[[], None]] = set()  # each waits for calls that have yet to read `settings`
        self.learned: dict[str, Learned] = {}
        self.operators: dict[str, Any] = {}  # for a framework to keep what its graphs name
        self.identity = "", 0  # by which a graph finds it, in this process or another
        self._functions: dict[str, Instantiation] = {}

    @staticmethod
    def load(text: str, path: str, include_dirs: list[str], defines: dict[str, str], fast_math: bool) -> Library:
        library = Library(Source(text, path, include_dirs, defines), fast_math)
        library.identity = register(library)
        return library

    @property
    def recipe(self) -> tuple[Any, ...]:
        """The arguments of `load`."""
        source = self.source
        return source.text, source.path, source.include_dirs, source.defines, self.fast_math

    def set_variable(self, variable: VariableInfo, data: bytes, given: object) -> None:
        """`data` has the bytes of `given`, which may be shorter than the variable."""
        for wait in self.before_setting:
            wait()
        before = self.settings[variable.name].data if variable.name in self.settings else variable.initial
        self.settings[variable.name] = setting = Setting(data + before[len(data) :], variable.is_constant)
        self.learned.pop(variable.name, None)
        if learned := learn(variable, given, setting.data):
            self.learned[variable.name] = learned

    def __getstate__(self) -> dict[str, Any]:
        """The source's own text, and what Python has set. Headers are read again when it is unpickled."""
        names = [variable.name for variable in self.source.variables if variable.name in self.settings]
        values = {name: (self.settings[name].data, name in self.learned and self.learned[name].given) for name in names}
        return {"format": FORMAT, "recipe": self.recipe, "fingerprint": self.source.fingerprint, "variables": values}

    def __setstate__(self, state: dict[str, Any]) -> None:
        require_format(state.get("format"), "this module")
        *options, fast_math = state["recipe"]
        Library.__init__(self, source := Source(*options), fast_math)
        if source.fingerprint != state["fingerprint"]:
            raise changed_headers(source.path)
        self.identity = register(self)
        for variable in source.variables:
            if variable.name in state["variables"]:
                self.set_variable(variable, *state["variables"][variable.name])

    def at(self, architecture: int) -> Library:
        source = self.source.at(architecture)
        return self if source is self.source else Library(source, self.fast_math)

    def function(self, name: str) -> Instantiation:
        return self._functions.get(name) or self._functions.setdefault(name, Instantiation(self, name))


def array_kind(dtype: str) -> ArgumentKind:
    """A complex array counts as one of its parts' type, which is what `complex<T>*` leaves open."""
    part = f"float{int(dtype[7:]) // 2}" if dtype.startswith("complex") else dtype
    return ArgumentKind("array", SCALARS.get(part))


def kind_of(value: Any) -> ArgumentKind:
    if value is None:
        return ArgumentKind("none")
    if (array := view(value)) is not None:
        return array_kind(array.dtype)
    if hasattr(value, "dtype") and hasattr(value.dtype, "names"):
        return ArgumentKind("scalar", SCALARS.get(dtype_name(value.dtype)))
    if isinstance(value, int):
        return ArgumentKind("number", BOOL if isinstance(value, bool) else I32 if abs(value) <= I32.highest else I64)
    return ArgumentKind("number", F64) if isinstance(value, float) else ArgumentKind("other")
