"""What the stages that schedule one gradient share."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Sequence

from retrograde.compiler.analysis.oracle import Oracle
from retrograde.compiler.autodiff.watch import Watcher
from retrograde.compiler.cost import CostModel
from retrograde.compiler.passes.folding import FoldingBuilder
from retrograde.compiler.stages import Stages
from retrograde.ir.builder import Builder
from retrograde.ir.core import Buffer, Const, Function, Op, Value, const
from retrograde.ir.launch import Launch
from retrograde.ir.numbers import Number
from retrograde.ir.ops import Access, Alloc, Apply, Loop, Require
from retrograde.ir.types import I32, I64
from retrograde.plan.estimate import Estimate, numbers_of_launch
from retrograde.plan.guards import Guard
from retrograde.plan.request import Request
from retrograde.plan.schedule import Decision, Factors, Schedule
from retrograde.plan.target import Target

USUAL_SCRATCH = 4 << 30  # with no limit given, fewer blocks run rather than take more
_LEAST_SHARE = 8  # a large launch has this part of the threads that the device holds

Subject = Launch | Buffer | Op
# False declines, and True accepts what has no factors. A function is asked only if its answer is needed.
Heuristic = Factors | bool | Callable[[], Factors | bool]


class Context:
    def __init__(self, launch: Launch, request: Request, inputs: Sequence[Number] | None, sizes: Sequence[int]) -> None:
        self.request, self.target = request, request.target or Target()
        self.name = launch.blocks.name
        self.params = list(launch.params)
        self.oracle = Oracle(self.params, inputs, sizes)
        self.host = FoldingBuilder()  # the plan, so far
        self.scratch_limit = Value(I64, "scratch_limit")  # negative for none
        self.host.region.params = [self.scratch_limit]
        self.limited = self.host.apply("le", 0, self.scratch_limit)
        self.scratch_used: Value = const(I64, 0)
        self.steps: dict[Decision, None] = {}
        self.offers = Counter[Decision]()
        self.watcher: Watcher | None = None  # for `check=True`
        self.kept: dict[Buffer, Value] = {}  # the bytes of each array that a forward launch fills for this gradient
        self.forward: Launch | None = None  # that launch, which yields their sizes
        self.keeps_results = False  # whether to try. Every output is then computed until that launch is split off
        self.could_keep_results = False
        self._cost = None if inputs is None else CostModel(self.params, inputs, sizes, self.target, self.kept)
        self._forward_seconds, self._numbers = 0.0, numbers_of_launch(inputs or (), sizes)
        self._on_host: dict[Value, Value] = {}

    @property
    def schedule(self) -> Schedule:
        return Schedule(tuple(self.steps))

    def estimate_forward(self, launch: Launch) -> None:
        if self._cost:
            self._forward_seconds = self._cost.steps([*self.host.region.ops, *launch.function.body.ops])[-1].seconds

    def estimate(self, plan: Function) -> Estimate:
        if not self._cost:
            return Estimate()
        companions = plan.body.params[len(self.params) + len(self.kept) : -1]
        for companion, position in zip(companions, itertools.cycle(self.request.named)):
            argument = self.params[7 + position]
            self._cost.sizes[companion] = self._cost.sizes.get(argument) or argument.type.size
        return Estimate(self._cost.steps(plan.body.ops), self._forward_seconds, self._numbers)

    def stages(self, launch: Launch) -> Stages:
        return Stages(launch, self.host.region)

    def allows(self, transform: str) -> bool:
        return transform in self.request.transforms

    def offer(self, transform: str, subject: Subject, heuristic: Heuristic = True) -> Decision | None:
        """The step to try here, if any. It is part of the schedule once it is `taken`."""
        if not self.allows(transform):
            return None
        first = _decision(transform, subject)
        offer, chooser = first._replace(place=self.offers[first]), self.request.chooser
        self.offers[first] += 1

        def proposal() -> Decision | None:
            factors = heuristic() if callable(heuristic) else heuristic
            return None if factors is False else offer if factors is True else offer.with_factors(factors)

        return chooser.choose(offer, proposal) if chooser else proposal()

    def take(self, step: Decision, **details: int | str) -> None:
        self.steps[step.with_factors(dict(step.factors) | details)] = None

    def attempt(self, transform: str, subject: Subject, heuristic: Heuristic, rewrite: Callable[..., bool]) -> bool:
        """`rewrite` takes the factors. If they are not legal, it changes nothing and says so."""
        step = self.offer(transform, subject, heuristic)
        if step and rewrite(**dict(step.factors)):
            self.take(step)
            return True
        return False

    def accepts(self, transform: str, subject: Subject, heuristic: Heuristic = True) -> bool:
        """For a step that is known to be legal, and that the caller then makes."""
        return self.attempt(transform, subject, heuristic, lambda **factors: True)

    def note(self, outcome: str, subject: Subject, **details: int | str) -> None:
        self.take(_decision(outcome, subject), **details)

    def prefers(self, condition: Value) -> bool:
        """As `oracle.holds`, where the plan is right either way and only its speed depends on the answer."""
        if isinstance(condition, Const) or condition not in self.oracle.uniform:
            return self.oracle.holds(condition)
        return self.oracle.ask(Guard("true", symbol=self.oracle.symbol(condition), advisory=True))

    def is_few(self, count: Value, most: int) -> bool:
        return self.prefers(Builder().apply("le", count, most))

    def divides(self, by: int, symbol: Value) -> bool:
        b = Builder()
        return by == 1 or self.oracle.holds(b.apply("eq", b.apply("rem", symbol, by), 0))

    def fills_device(self, launch: Launch, times: int = 1, each: Value | None = None) -> bool:
        """Whether the forward's threads, each counted `each` times, are so many times those that the device holds."""
        return self.prefers(self.host.apply("le", times * self.target.threads, self.threads(launch, each)))

    def threads(self, launch: Launch, each: Value | None = None) -> Value:
        """The forward's, on the host. It saturates."""
        host = self.host
        work = host.apply("mul", host.cast(each, I64) if each else 1, const(I64, launch.coarsening))
        for extent in (*launch.grid, *launch.block):
            work = host.apply("min", host.apply("mul", work, host.cast(extent, I64)), I32.highest)
        return work

    def is_large(self, launch: Launch) -> bool:
        """Whether it is worth a compilation for its own small numbers."""
        return self.fills_device(launch, each=const(I64, _LEAST_SHARE))

    def scratch_left(self) -> Value:
        return self.host.apply("sub", self.scratch_limit, self.scratch_used)

    def scratch_budget(self) -> Value:
        """For tapes."""
        return self.host.apply("select", self.limited, self.scratch_left(), USUAL_SCRATCH)

    def require_scratch(self, size: Value) -> Value:
        """Checks that `size` more bytes are within the limit, and gives the total."""
        host = self.host
        total = host.apply("add", self.scratch_used, size)
        enough = host.apply("or", host.apply("not", self.limited), host.apply("le", total, self.scratch_limit))
        message = "scratch_limit is {} bytes, and this gradient needs at least {}"
        host.add(Require(enough, message, [self.scratch_limit, total]))
        return total

    def allocate(self, buffer: Buffer, size: Value) -> Buffer:
        self.scratch_used = self.require_scratch(size)
        return self.host.add(Alloc(buffer, size)).buffer

    def on_host(self, symbol: Value) -> Value:
        """The host's copy of a value that is the same for the whole launch."""
        op = symbol.op
        if isinstance(op, Apply) and symbol not in self._on_host:
            operands = map(self.on_host, op.operands)
            self._on_host[symbol] = self.host.apply(op.function, *operands, type=symbol.type, name=symbol.name)
        return self._on_host.get(symbol, symbol)


def _decision(name: str, subject: Subject) -> Decision:
    if not isinstance(subject, Op):
        return Decision(name, subject.name if isinstance(subject, Buffer) else "launch", None)
    what = "loop" if isinstance(subject, Loop) else "branch" if subject.regions else "value"
    what = subject.buffer.name if isinstance(subject, Access) else what
    return Decision(name, what, subject.span.line if subject.span else None)
