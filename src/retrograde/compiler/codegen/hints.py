"""Names for the values that the user did not name, from what they are or else from what they are for."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

from retrograde.compiler.codegen.variables import Liveness
from retrograde.ir.core import Const, Op, Region, Value
from retrograde.ir.ops import COMPARISONS, Access, Apply, Ballot, If, Load, Loop, Shuffle
from retrograde.ir.types import BOOL

_LONGEST = 28
_FARTHEST = 12  # users that are looked at for a name
_JOINED = {"add": "plus", "sub": "minus", "mul": "times", "div": "over", "rg_quotient": "over", "rem": "mod"}
_UNTELLING = {*_JOINED, *COMPARISONS, "select", "and", "or", "xor", "not", "shl", "shr", "fma", "fmaf", "alive"}
_MADE_UP = re.compile(rf"_(term|part|slope|{'|'.join(_JOINED.values())})|^term")
_NUMBERS = {1: "one", 2: "two", 0.5: "half"}


class NameHints:
    def __init__(self, liveness: Liveness, names: Mapping[Value, object]) -> None:
        """`names` has the text of each value that is printed so far."""
        self.users, self.around, self.names = liveness.users, liveness.around, names
        self.adjoints: set[Value] = set()
        for op in liveness.position:
            if isinstance(op, Op) and any(one in self.adjoints or one.name.startswith("d_") for one in op.operands):
                self.adjoints.update(op.results)

    def of(self, value: Value) -> str:
        name = value.name or self._by_origin(value)
        if name and (value.name or len(name) <= _LONGEST):
            return name
        return "test" if value.type is BOOL else self._by_use(value)

    def _word(self, value: Value) -> str:
        """Empty unless one word stands for it."""
        if isinstance(value, Const):
            return _NUMBERS.get(value.value, "")
        found = re.fullmatch(r"[A-Za-z_]\w*(?:\.[xyz])?(?:\.v\[\d+\])?", str(self.names.get(value, "")))
        if found:
            return re.sub(r"(_value|_pack)?(_\d+)?(\.v\[\d+\])?$", "", found[0]).replace("Idx.", "_")
        if isinstance(value.op, Apply) and value.op.function in ("cast", "neg"):
            return self._word(value.op.operands[0])
        return value.op.buffer.name if isinstance(value.op, Load) else ""

    def _by_origin(self, value: Value) -> str:
        op = value.op
        if isinstance(op, Access):
            name = op.buffer.name
            return name.removesuffix("_saved") if name.endswith("_saved") else f"{name}_value"
        if isinstance(op, Shuffle | Ballot):
            return "other" if isinstance(op, Shuffle) else "lanes"
        if isinstance(op, If):
            yielded = [arm.yields[op.results.index(value)] for arm in op.regions]
            return next(filter(None, (one.name or self._by_origin(one) for one in yielded)), "")
        return self._by_formula(op) if isinstance(op, Apply) else ""

    def _by_formula(self, op: Apply) -> str:
        function, words = op.function, [*map(self._word, op.operands)]
        if function == "alive":
            return words[0] and f"has_{words[0]}"
        if function == "cast":
            return words[0]
        if not op.result.type.is_float:
            is_lane = function in ("rem", "div") and words[0] == "thread_x" and _is(op.operands[1], 32)
            return {"rem": "lane", "div": "warp"}[function] if is_lane else ""
        if function == "mul" and words[0] and op.operands[0] is op.operands[1]:
            return f"{words[0]}_squared"
        if function in _JOINED and all(words):
            joined = f"{words[0]}_{_JOINED[function]}_{words[1]}"
            return "" if re.search(_MADE_UP, " ".join(words)) else joined
        if function in _UNTELLING:
            return ""
        called = function.strip("_") if function == "neg" else re.sub(r"^_*|f$", "", function)
        return (
            f"{called}_{words[0]}"
            if words and words[0] and not isinstance(op.operands[0], Const)
            else f"{called}_value"
        )

    def _by_use(self, value: Value) -> str:
        waiting = [value]
        for each in waiting:
            for user in self.users[each][:_FARTHEST] if len(waiting) < _FARTHEST else ():
                is_direct = each is value
                if isinstance(user, Access):
                    if each is user.index:
                        return f"{user.buffer.name}_{'index' if is_direct else 'offset'}"
                    return self._part_of(user.buffer.name, value)
                if isinstance(user, Loop) and each is user.count:
                    return f"{user.counter.name.removesuffix('_step') or 'iteration'}_count"
                for following in self._made_from(each, user):
                    if following.name and following.type is not BOOL:
                        is_same = is_direct and not isinstance(user, Apply)
                        return following.name if is_same else self._part_of(following.name, value)
                    waiting.append(following)
        return "term" if value.type.is_float else "bound"

    def _part_of(self, whole: str, value: Value) -> str:
        if not value.type.is_float:
            return f"{whole}_part"
        is_slope = whole.startswith("d_") and value not in self.adjoints and isinstance(value.op, Apply)
        return f"{whole[2:].removesuffix('_sum')}_slope" if is_slope else f"{whole.removesuffix('_sum')}_term"

    def _made_from(self, value: Value, user: Op | Region) -> Sequence[Value]:
        if isinstance(user, Loop):
            return [row.param for row in user.carried() if row.init is value]
        if isinstance(user, Op):
            return [] if user.regions else user.results
        around = self.around[user]
        results = around[-1][0].results if around else []
        if around and isinstance(around[-1][0], Loop):
            results = [param if param.name else result for param, result in zip(user.params, results, strict=True)]
        return [result for result, one in zip(results, user.yields, strict=False) if one is value]


def _is(value: Value, number: int) -> bool:
    return isinstance(value, Const) and value.value == number
