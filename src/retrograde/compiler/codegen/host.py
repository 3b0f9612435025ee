"""The host side of a launch's IR, as a `Plan`: a slot for each value, and a step for each operation."""

from __future__ import annotations

from collections.abc import Sequence

from retrograde.compiler.analysis.flow import written_in
from retrograde.compiler.codegen.cuda import kernel, kernel_params, scaled_textures
from retrograde.compiler.codegen.names import Names
from retrograde.ir.core import Buffer, Const, Function, Op, Region, Tape, Value
from retrograde.ir.launch import Launch, threads_of
from retrograde.ir.ops import Alloc, Apply, Atomic, Clear, Copy, Load, Parallel, Require, Resident, SizeOf
from retrograde.plan.plan import (
    AllocateStep,
    ComputeStep,
    FillStep,
    LaunchStep,
    OccupancyStep,
    Plan,
    PlanSlot,
    ReadBackStep,
    RequireStep,
    Role,
    Step,
)
from retrograde.plan.request import Request

_SHAPE = 7  # a host function first takes the grid, the block and the bytes of shared memory


def forward_plan(function: Function, *, fast_math: bool, checked: bool) -> Plan:
    return _PlanWriter(function, [], written_in(Launch(function).body.ops)).plan(fast_math, checked)


def gradient_plan(function: Function, request: Request, *, fast_math: bool) -> Plan:
    roles: list[Role] = ["adjoint", "seed"] if request.fresh else ["adjoint"]
    companions = [(role, position) for role in roles for position in request.named]
    return _PlanWriter(function, [*companions, ("scratch limit", 0)], set()).plan(
        fast_math, request.checked, request.keeps
    )


class _PlanWriter:
    def __init__(self, function: Function, last: Sequence[tuple[Role, int]], written: set[Buffer]) -> None:
        """`last` has the role and the number of each parameter that follows the arguments."""
        self.file = function.span.file if function.span else ""
        self.body, params = function.body, function.body.params
        self.arguments = params[_SHAPE : len(params) - len(last)]
        roles: list[tuple[Role, int]] = [("shape", at) for at in range(_SHAPE)]
        for at, value in enumerate(self.arguments):
            roles.append(("output" if value in written else "argument" if isinstance(value, Buffer) else "scalar", at))
        self.roles = dict(zip(params, [*roles, *last], strict=True))
        self.launches = {op: kernel_params(op, params[_SHAPE:]) for op in self.body.ops if isinstance(op, Parallel)}
        self.kernels = {blocks.name: number for number, blocks in enumerate(self.launches)}
        self.names, self.slots = Names(), list[PlanSlot]()
        self.indices: dict[Value, int] = {}

    def plan(self, fast_math: bool, checked: bool, guesses: bool = False) -> Plan:
        steps = [self.step(op, guesses) for op in self.body.ops if not isinstance(op, SizeOf)]
        kernels = [
            kernel(op, params, fast_math=fast_math, checked=checked, file=self.file)
            for op, params in self.launches.items()
        ]
        results = tuple(map(self.integer, self.body.yields))
        return Plan(tuple(kernels), tuple(self.slots), tuple(steps), results)

    def slot(self, value: Value) -> int:
        if value not in self.indices:
            self.indices[value] = len(self.slots)
            self.slots.append(self.describe(value))
        return self.indices[value]

    def describe(self, value: Value) -> PlanSlot:
        if isinstance(value, Const):
            return PlanSlot(str(value.value), "constant", int(value.value))
        if isinstance(value.op, SizeOf):
            array = value.op.operands[0]
            return PlanSlot(self.names.new(f"{array.name}_bytes"), "size", self.arguments.index(array))
        name = self.names.new(value.name)
        if value.op is None:
            return PlanSlot(name, *self.roles[value])
        if isinstance(value, Buffer):
            return PlanSlot(name, "residual" if isinstance(value, Tape) else "scratch")
        return PlanSlot(name, "computed")

    def integer(self, value: Value) -> int:
        """The slot of a value that the host itself reads."""
        assert not value.type.is_float and not isinstance(value, Buffer), f"a plan's steps depend on {value}"
        at = self.slot(value)
        if self.slots[at].role == "scalar":
            self.slots[at] = self.slots[at]._replace(role="integer")
        return at

    def step(self, op: Op, guesses: bool) -> Step:
        slot, integer, operands = self.slot, self.integer, op.operands
        match op:
            case Apply():
                inputs = tuple(map(integer, operands))
                return ComputeStep(integer(op.result), op.function, inputs, operands[-1].type, op.result.type)
            case Resident():
                return OccupancyStep(slot(op.result), self.kernels[op.kernel], *map(integer, operands))
            case Require():
                return RequireStep(integer(operands[0]), op.message, tuple(map(integer, operands[1:])))
            case Alloc():
                return AllocateStep(slot(op.result), integer(operands[0]))
            case Clear():
                return FillStep(slot(operands[0]), None, integer(operands[1]))
            case Copy():
                return FillStep(slot(operands[0]), slot(operands[1]), integer(operands[2]))
            case Load():
                step = ReadBackStep(integer(op.result), slot(op.buffer), integer(op.index), op.type)
                later = Region(ops=self.body.ops[self.body.ops.index(op) :])
                if any(count.buffer is op.buffer for count in later.find(Atomic)):
                    return step._replace(kind="forecast")
                return step._replace(kind="guessable") if guesses else step
        assert isinstance(op, Parallel), f"the host cannot run a {type(op).__name__}"
        x, y, z, i, j, k = map(integer, [*operands, *threads_of(op).operands])
        shared = [integer(inner.operands[0]) for inner in op.body.ops if isinstance(inner, Alloc) and inner.operands]
        textures = [texture for texture, _ in scaled_textures(op.body, self.launches[op])]
        arguments = tuple(map(slot, [*self.launches[op], *textures]))
        return LaunchStep(list(self.launches).index(op), (x, y, z), (i, j, k), tuple(shared), arguments)
