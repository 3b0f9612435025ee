"""Finds, in the device's reading of a source, the kernels that the host's reading launches."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import cached_property

from retrograde.frontend.clang.cxx_types import Type
from retrograde.frontend.clang.declarations import Declarations, kind_of, user_code
from retrograde.frontend.clang.kinds import Kind
from retrograde.frontend.clang.layout import refusal
from retrograde.frontend.clang.tree import Node
from retrograde.frontend.lower.closures import closure_of
from retrograde.frontend.lower.frame import Closure


class DeviceSide:
    """Nothing is parsed until a kernel is asked for."""

    def __init__(self, read: Callable[[], Declarations]) -> None:
        self._read = read

    @cached_property
    def declarations(self) -> Declarations:
        return self._read()

    @cached_property
    def _nodes(self) -> list[Node]:
        return [node for node in user_code(self.declarations.parse) if node.kind in (Kind.NAME, Kind.LAMBDA)]

    def kernel(self, launched: Node) -> Node:
        symbol = launched.symbol
        for candidate in self._candidates(launched):
            if (
                candidate.kind != Kind.FUNCTION_TEMPLATE
                and kind_of(candidate) == "kernel"
                and candidate.symbol == symbol
            ):
                return candidate
        raise refusal(
            f"the kernel '{launched.display_name}' is not there when __CUDA_ARCH__ is defined",
            "Neither a kernel's parameters nor a template's launch may depend on that macro.",
        )

    def _candidates(self, launched: Node) -> Iterator[Node]:
        yield from self.declarations.functions.get(launched.qualified_name, ())
        for node in self._nodes:
            if node.kind == Kind.NAME and node.name == launched.name and node.referenced:
                yield node.referenced

    def closure(self, type: Type) -> Closure | None:
        """Of a lambda that host code made, and so that no device code has lowered."""
        made = (node for node in self._nodes if node.kind == Kind.LAMBDA and node.type.plain is type.plain)
        return next(map(closure_of, made), None)
