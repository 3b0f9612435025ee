"""The `m` of `PYBIND11_MODULE` and of `TORCH_LIBRARY`, and the object that their names end up in."""

from __future__ import annotations

import enum
import itertools
from collections.abc import Callable
from typing import Any

import torch

from retrograde.api.module import UnknownName
from retrograde.errors import SourceError
from retrograde.frameworks.torch.extension.calls import BoundFunction, Overload
from retrograde.frameworks.torch.extension.cxx import Text
from retrograde.frameworks.torch.extension.files import Keyword
from retrograde.frameworks.torch.extension.passing import schema_type
from retrograde.frontend.wrappers.records import Prototype
from retrograde.suggestions import suggestion

Bindable = tuple[Callable[..., Any], Prototype]

# Which implementation of an operator is taken. Those for autograd, autocast and meta tensors are not needed.
_RANKS = {"CUDA": 3, "": 2, "CompositeExplicitAutograd": 2, "CompositeImplicitAutograd": 2, "CPU": 1}
_serial = itertools.count()
_libraries: dict[str, Any] = {}  # the last that was loaded under each namespace of torch.ops


class Namespace:
    """An extension's functions by name, or a submodule's."""

    def __init__(self, name: str, parent: Namespace | None = None) -> None:
        self._rg_name, self._rg_parent = name, parent
        self._rg_classes: set[str] = set()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_rg_"):  # as while being copied
            raise AttributeError(name)
        if name in self._rg_classes:
            raise UnknownName(f"'{name}' is a class, and only functions can be loaded: bind one that takes its fields")
        raise UnknownName(f"{self._rg_name} has no function '{name}'{suggestion(name, dir(self))}")

    def __dir__(self) -> list[str]:
        return sorted(name for name in vars(self) if not name.startswith(("_rg_", "__")))

    def __repr__(self) -> str:
        return f"<retrograde extension {self._rg_name}: {', '.join(dir(self))}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self._rg_parent, self._rg_name)

    def __deepcopy__(self, _: object) -> Namespace:
        return self


def add(space: Namespace, name: str, function: Bindable, keywords: list[Keyword]) -> BoundFunction:
    code, prototype = function
    if keywords:
        prototype = prototype._replace(names=(*(str(one.name) for one in keywords), *prototype.names[len(keywords) :]))
    defaults = {str(one.name): one.default[0] for one in keywords if one.default}
    bound: BoundFunction = vars(space).setdefault(name, BoundFunction(space, name, f"{name} {next(_serial)}"))
    bound.overloads.append(Overload(name, code, prototype, defaults))
    return bound


class ModuleBinder:
    """`py::module_`."""

    def __init__(self, space: Namespace) -> None:
        self.space = space

    def define(self, name: Text, function: Bindable, *extras: Any) -> ModuleBinder:
        add(self.space, str(name), function, [one for one in extras if isinstance(one, Keyword)])
        return self

    def attribute(self, name: Text) -> Callable[[Any], None]:
        return lambda value: setattr(self.space, str(name), str(value) if isinstance(value, Text) else value)

    def submodule(self, name: Text) -> ModuleBinder:
        return ModuleBinder(vars(self.space).setdefault(str(name), Namespace(str(name), self.space)))

    def bound_class(self, name: Text) -> None:
        self.space._rg_classes.add(str(name))

    def enumeration(self, name: Text) -> _EnumBinder:
        return _EnumBinder(self.space, str(name))


class _EnumBinder:
    def __init__(self, space: Namespace, name: str) -> None:
        self.space, self.name, self.members = space, name, dict[str, int]()

    def value(self, name: Text, number: int) -> _EnumBinder:
        self.members[str(name)] = number
        setattr(self.space, self.name, enum.IntEnum(self.name, self.members))
        return self

    def export(self) -> _EnumBinder:
        vars(self.space).update(getattr(self.space, self.name).__members__)
        return self


class OperatorTable:
    """What the `TORCH_LIBRARY` blocks of all files say, which may come in any order."""

    def __init__(self) -> None:
        self.schemas: dict[tuple[str, str], str] = {}
        self.implementations: dict[tuple[str, str], tuple[int, Bindable]] = {}

    def publish(self, space: Namespace) -> None:
        """As the extension's attributes, and under `torch.ops`, where they replace those of an earlier load."""
        libraries: dict[str, Any] = {}
        for (namespace, name), (_, function) in self.implementations.items():
            pairs = zip(function[1].names, map(schema_type, function[1].parameters), strict=True)
            inferred = (
                f"{name}({', '.join(f'{type} {one}' for one, type in pairs)}) -> {schema_type(function[1].result)}"
            )
            written = self.schemas.get((namespace, name))
            if written is None:
                continue  # it implements someone else's operator
            schema = written if "(" in written else inferred
            arguments = torch._C.parse_schema(schema).arguments
            keywords = [Keyword(one.name, (one.default_value,) * one.has_default_value()) for one in arguments]
            own = Namespace(namespace)
            bound = add(own, name, function, keywords)
            plain = name.partition(".")[0]
            if plain not in vars(space) or "." in name:
                add(space, plain, function, keywords)
            if namespace not in libraries:
                if namespace in _libraries:
                    _libraries.pop(namespace)._destroy()
                libraries[namespace] = _libraries[namespace] = torch.library.Library(namespace, "FRAGMENT")  # type: ignore[no-untyped-call]
            try:
                libraries[namespace].define(schema)
            except RuntimeError as error:
                cause = f"cannot define torch.ops.{namespace}.{name}: {str(error).partition('. ')[0]}"
                raise SourceError(None, cause, "Do not load the compiled extension as well.") from None
            libraries[namespace].impl(name, bound, "CompositeImplicitAutograd")


class LibraryBinder:
    """`torch::Library`."""

    def __init__(self, table: OperatorTable, namespace: str, key: str = "") -> None:
        self.table, self.namespace, self.key = table, namespace, key

    def _name(self, written: str) -> tuple[str, str]:
        return self.namespace, str(written).partition("(")[0].strip().rpartition("::")[2]

    def declare(self, schema: Text, function: Bindable | None = None) -> LibraryBinder:
        self.table.schemas[self._name(schema)] = str(schema)
        return self.implement(schema, function) if function else self

    def implement(self, name: Text, function: Bindable, *is_for: bool) -> LibraryBinder:
        """`is_for` says whether the call names CUDA, and whether it names the CPU."""
        key = self.key if not is_for else "CUDA" if is_for[0] else "CPU" if is_for[1] else "other"
        known = self.table.implementations.get(self._name(name))
        if known is None or _RANKS.get(key, 0) > known[0]:
            self.table.implementations[self._name(name)] = _RANKS.get(key, 0), function
        return self
