"""The state of one function's translation."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import byref, c_uint, c_void_p
from typing import TYPE_CHECKING, NamedTuple

from retrograde.errors import SourceError, Span
from retrograde.frontend.clang.cxx_types import Type
from retrograde.frontend.clang.libclang import clang
from retrograde.frontend.clang.tree import Node, Position
from retrograde.frontend.lower.frame import Closure

if TYPE_CHECKING:
    from retrograde.frontend.wrappers.translation import FileTranslation


class Place(NamedTuple):
    """An lvalue, as two Python expressions. Each is to be evaluated once. A temporary has only its value."""

    container: str
    key: str = "0"
    is_temporary: bool = False

    @property
    def value(self) -> str:
        return self.container if self.is_temporary else f"{self.container}[{self.key}]"

    @property
    def reference(self) -> str:
        """An object whose item 0 it is."""
        if self.is_temporary:
            return f"[{self.container}]"
        return self.container if self.key == "0" else f"address({self.container}, {self.key})"


def temporary(value: str) -> Place:
    return Place(value, is_temporary=True)


class WrapperFrame(ABC):
    """The methods that recur are given by `WrapperBody`, so that the modules behind them need not import each other."""

    def __init__(self, file: FileTranslation, span: Span | None) -> None:
        self.file, self.parse, self.here = file, file.parse, span
        self.lines: list[tuple[str, Span | None]] = []
        self.variables: dict[Node, Place] = {}
        self.closure: Closure | None = None
        self._depth = 1

    @abstractmethod
    def value(self, node: Node) -> str:
        """The Python expression for what `node` gives."""

    @abstractmethod
    def place(self, node: Node) -> Place:
        """The object that `node` names, or a temporary that holds its value."""

    @abstractmethod
    def call(self, node: Node) -> Place:
        """The result of a call."""

    @abstractmethod
    def initial(self, type: Type, node: Node) -> str:
        """What a new object of this type holds, or a reference refers to, when `node` initialises it."""

    def span(self, node: Node) -> Span | None:
        """Where a macro's argument was written, or else where the macro was used."""
        file, line, column, offset = c_void_p(), c_uint(), c_uint(), c_uint()
        clang.getFileLocation(node.location, byref(file), byref(line), byref(column), byref(offset))
        return self.parse.span_at(Position(file.value or 0, line.value, column.value, offset.value)) or self.here

    def refused(self, error: SourceError, node: Node) -> str:
        """An expression that raises it."""
        self.file.refusals.append((error.span or self.span(node), error.cause, error.advice))
        return f"refuse({len(self.file.refusals) - 1})"

    def emit(self, text: str) -> None:
        self.lines.append(("    " * self._depth + text, self.here))

    @contextmanager
    def suite(self, header: str) -> Iterator[None]:
        self.emit(f"{header}:")
        count = len(self.lines)
        self._depth += 1
        try:
            yield
        finally:
            if len(self.lines) == count:
                self.emit("pass")
            self._depth -= 1
