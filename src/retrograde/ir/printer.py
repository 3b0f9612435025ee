"""The IR as text, for people who work on the compiler. `tests/compiler/ir_text.py` reads it back.

    (%x: global[f32], %n: i32) {
      %0: i32, %sum: f32 = Loop[unroll=4] %n, true, 0.0 (%i: i32, %sum.1: f32) {
        %1: f32 = Load %x, %i
        %2: f32 = add %sum.1, %1
        yield true, %2
      }
      yield %sum
    }

A value's type follows its first mention. A literal with no type is an `i32` or an `f32`.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

from retrograde.ir.core import FALSE, NULL, TRUE, Buffer, Const, Function, Op, Region, Value
from retrograde.ir.ops import Apply, Label
from retrograde.ir.types import F32, I32

_HIDDEN = ("operands", "results", "regions", "span", "type", "reads", "writes", "puns", "advice")
_OF_BUFFERS = ("size", "restrict", "contents", "takes_any_writer", "group")
_WORDS = {TRUE: "true", FALSE: "false", NULL: "null"}


def show(item: Function | Region) -> str:
    return _Printer().region(item.body if isinstance(item, Function) else item, "")


class _Printer:
    def __init__(self) -> None:
        self.names: dict[Value | Label, str] = {}
        self.taken: Counter[str] = Counter()

    def name(self, item: Value | Label, stem: str) -> str:
        if item not in self.names:
            count = self.taken[stem]
            self.taken[stem] += 1
            self.names[item] = f"{stem}{count}" if len(stem) == 1 else f"{stem}.{count}" if count else stem
        return self.names[item]

    def value(self, value: Value) -> str:
        if isinstance(value, Const):
            return _WORDS.get(value) or (str(value.value) if value.type in (I32, F32) else repr(value))
        return self.names.get(value) or f"{self.name(value, f'%{value.name}')}: {self.type(value)}"

    def values(self, values: Iterable[Value]) -> str:
        return ", ".join(map(self.value, values))

    def type(self, value: Value) -> str:
        if not isinstance(value, Buffer):
            return repr(value.type)
        if primal := getattr(value, "primal", None):
            return f"{type(value).__name__}[{self.value(primal)}]"
        details = [repr(value.element)] if value.element else []
        details += [self.attribute(key, item) for key in _OF_BUFFERS if (item := getattr(value, key, None))]
        kind = value.space.value if type(value) is Buffer else f"{value.space.value}.{type(value).__name__}"
        return f"{kind}[{', '.join(details)}]"

    def attribute(self, key: str, item: object) -> str:
        if item is True or isinstance(item, Op):
            return key
        if isinstance(item, Label):
            return self.name(item, "^")
        item = item.name if isinstance(item, Function) else tuple(item) if isinstance(item, tuple) else item
        return f"{key}={item if isinstance(item, str) and item.isidentifier() else repr(item)}"

    def operation(self, op: Op, indent: str) -> str:
        shown = {key: item for key, item in vars(op).items() if item or (key, item) == ("unroll", 0)}
        title = shown.pop("function") if isinstance(op, Apply) else type(op).__name__
        details = ", ".join(self.attribute(key, shown[key]) for key in sorted(shown) if key not in _HIDDEN)
        results = f"{self.values(op.results)} =" if op.results else ""
        parts = [results, f"{title}[{details}]" if details else title, self.values(op.operands)]
        return " ".join(filter(None, [*parts, *(self.region(inner, indent) for inner in op.regions)]))

    def region(self, region: Region, indent: str) -> str:
        params = f"({self.values(region.params)}) " if region.params else ""
        lines = [self.operation(op, indent + "  ") for op in region.ops]
        if region.yields:
            lines.append(f"yield {self.values(region.yields)}")
        return params + "{" + "".join(f"\n{indent}  {line}" for line in lines) + (f"\n{indent}}}" if lines else "}")
