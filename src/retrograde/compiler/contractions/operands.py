"""What generated launches share: the lengths of the arrays that formulas read, and the reverse of a formula.

Gradients are added atomically, so their addresses need no analysis.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

from retrograde.compiler.analysis.activity import Activity
from retrograde.compiler.autodiff.formulas import differentiable_operands
from retrograde.compiler.autodiff.pairs import unmask
from retrograde.compiler.autodiff.reverse import Directions, reverse
from retrograde.compiler.context import Context
from retrograde.compiler.contractions.building import FormulaBuilder
from retrograde.compiler.contractions.formulas import Formula
from retrograde.compiler.memory.shadows import Arrays
from retrograde.compiler.passes.hoist import hoist_invariants
from retrograde.compiler.prepare import tidy
from retrograde.ir.builder import ZERO, Builder
from retrograde.ir.core import Buffer, Region, Value, used_in
from retrograde.ir.launch import Launch
from retrograde.ir.ops import Accumulate, If
from retrograde.ir.types import I64, U32, Scalar


class Operands:
    def __init__(self, launch: Launch, arrays: Arrays, activity: Activity, context: Context) -> None:
        self.launch, self.arrays, self.context = launch, arrays, context
        self.active = {each for each in launch.arguments if any(node in activity for node in activity.nodes([each]))}
        self.sizes: dict[Buffer, Value] = {}  # of the arrays in scratch that have no adjoint
        self.length, self.launches = functools.cache(self._length), 0

    def _length(self, array: Buffer, type: Scalar) -> Value:
        host, primal = self.context.host, getattr(array, "primal", array)
        count = host.apply("div", host.cast(self.sizes.get(primal) or self.arrays.size(primal), I64), type.size)
        return host.apply("cast", count, type=U32, name=f"{primal.name}_length")

    def active_in(self, formula: Formula) -> list[Value]:
        """The arrays, and then the numbers, to which it may pass an adjoint."""
        found = {part.subject for part in formula.parts() if part.type.is_float} & self.active
        return sorted(filter(None, found), key=lambda each: (not isinstance(each, Buffer), each.serial))

    def name(self, what: str) -> str:
        """Of the next launch. It is numbered, as the arrays `x` and `x_` print alike."""
        self.launches += 1
        return f"{self.context.name}_{what}_{self.launches}"

    def finished(self, launch: Launch) -> Launch:
        unmask(launch.body, Region())
        for stage in tidy, hoist_invariants, tidy:
            self.context.stages(launch)(stage, launch.body)
        return launch

    def scatter(self, operand: Formula, builder: FormulaBuilder, adjoint: Value) -> None:
        """The operand's own reverse. Only a term that the source made can have left an adjoint that is not zero."""
        b = builder.b
        with b.when(b.apply("ne", adjoint, 0)):
            with b.inside() as forward:
                value = builder.fetch(operand)()
            self.reverse(b, forward, [(value, adjoint)])

    def reverse(
        self, b: Builder, forward: Region, seeds: Sequence[tuple[Value, Value]], wanted: Sequence[Value] = ()
    ) -> list[Value]:
        """Adds `forward`, which has no loops, and its reverse. Gives the adjoints of `wanted`."""
        used, shadows = {*used_in(forward.ops), *(value for value, _ in seeds)}, self.arrays.shadows
        numbers = [each for each in self.arrays.named if each.argument is not each.primal and each.argument in used]
        activity = Activity(forward, [*self.active, *wanted], [value for value, _ in seeds], differentiable_operands)
        backward = reverse(
            forward, Directions(activity, shadows), seeds, [*(each.argument for each in numbers), *wanted]
        )
        for branch in backward.find(If):
            branch.mirror = None
        b.region.ops += [*forward.ops, *backward.ops]
        for each, adjoint in zip(numbers, backward.yields, strict=False):
            if each.argument in activity:
                b.add(Accumulate(shadows[each.primal, each.argument.type], ZERO, adjoint))
        return backward.yields[len(numbers) :]
