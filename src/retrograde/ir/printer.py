"""The IR as text, for people who work on the compiler."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from retrograde.ir.core import Const, Function, Op, Region, Value
from retrograde.ir.ops import Apply, Call, Jump, Scope

_SHOWN = ("function", "what", "axis", "stride", "mode", "how", "vote", "level", "descending", "volatile", "wide")


def show(item: Function | Region) -> str:
    return "\n".join(_Printer().region(item.body if isinstance(item, Function) else item, ""))


class _Printer:
    def __init__(self) -> None:
        self.numbers: dict[object, int] = {}

    def number(self, item: object) -> int:
        return self.numbers.setdefault(item, len(self.numbers))

    def values(self, values: Iterable[Value], typed: bool = False) -> str:
        return ", ".join(
            repr(value)
            if isinstance(value, Const)
            else f"%{value.name}.{self.number(value)}" + (f":{value.type!r}" if typed else "")
            for value in values
        )

    def title(self, op: Op) -> str:
        if isinstance(op, Apply):
            return op.function
        details = [f"{key}={value}" for key in _SHOWN if (value := getattr(op, key, None))]
        if isinstance(op, Call):
            details.append(op.callee.name)
        if isinstance(op, Scope | Jump):
            details.append(f"^{self.number(op.label)}")
        return type(op).__name__ + (f"[{', '.join(details)}]" if details else "")

    def region(self, region: Region, indent: str) -> Iterator[str]:
        yield f"{indent}{{ {self.values(region.params, typed=True)}".rstrip()
        for op in region.ops:
            results = f"{self.values(op.results, typed=True)} = " if op.results else ""
            yield f"{indent}  {results}{self.title(op)} {self.values(op.operands)}".rstrip()
            for inner in op.regions:
                yield from self.region(inner, indent + "  ")
        yield f"{indent}}} {self.values(region.yields)}".rstrip()
