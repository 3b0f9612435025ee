"""The conditions under which a variant holds, as the body of a C++ function."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence

from retrograde.aot.host_text import Arithmetic, wrapped
from retrograde.compiler.codegen.expressions import EQUALITY, UNARY, Expression, negation
from retrograde.compiler.passes.prune import prune
from retrograde.ir.builder import Builder
from retrograde.ir.core import Const, Value, const
from retrograde.ir.launch import AXES
from retrograde.ir.ops import Apply
from retrograde.ir.types import I64, Scalar
from retrograde.plan.guards import ONE, Division, Guard, Inequality, Linear, Reach, Symbol, Within

Asked = Sequence[tuple[Guard, bool]]

_CLAIMS = {"owned": "OWNED", "in step": "IN_STEP", "once": "ONCE", "plain": "PLAIN"}
_USED = ("Form", "Within", "Step", "Reach", "Extents", "variable", "fits", "prove", "Claim")
_INDICES = [f"{what}_{axis}" for what in ("block", "thread") for axis in AXES]
_TYPES = {(type.lowest, type.highest): type.cuda for type in Scalar if type.is_integer or type is Scalar.BOOL}


def condition_lines(symbols: Sequence[Symbol], asked: Asked, inputs: Sequence[Expression]) -> list[str]:
    """Statements that return whether a plan with these answers is right for a launch. There are none if it always is.

    A plan that was told that threads might meet is right when they do not, so only the other answers are checked.
    """
    tests = [(guard.symbol, answer) for guard, answer in asked if guard.kind == "true"]
    claims = [guard for guard, answer in asked if answer and guard.kind in _CLAIMS]
    numbers = sorted({symbol for guard in claims for symbol in _symbols_of(guard)})
    if not tests and not claims:
        return []

    b, known = Builder(), dict[Value, Expression]()
    values: list[Value] = []
    for function, operands, _, type in symbols:
        if function == "input":
            values.append(Value(type))
            known[values[-1]] = inputs[operands[0]]
        elif function == "literal":
            values.append(const(type, operands[0]))
        else:
            values.append(b.apply(function, *(values[at] for at in operands), type=type))
    b.region.yields = [values[symbol] for symbol in (*(symbol for symbol, _ in tests), *numbers, *numbers)]
    prune(b.region)
    uses = Counter([*(value for op in b.region.ops for value in op.operands), *b.region.yields])
    out = Arithmetic(known, uses, _INDICES)
    for op in b.region.find(Apply):
        out.compute(op)

    def test(symbol: int, answer: bool) -> str:
        text = out.of(values[symbol])
        return (text if answer else negation(text)).within(EQUALITY)

    if not claims:
        return [*out.lines, wrapped(f"return {' && '.join(dict.fromkeys(test(*pair) for pair in tests))};")]
    if tests:
        out.line(
            f"if ({' || '.join(dict.fromkeys(test(symbol, not answer) for symbol, answer in tests))}) return false;"
        )
    texts = {symbol: out.of(values[symbol]).within(UNARY) for symbol in numbers}
    key = dict.fromkeys(texts[symbol] for symbol in numbers if not isinstance(values[symbol], Const))
    opening = wrapped(f"return rg::proof::remembered({_list(key)}, [&] {{")
    return [*out.lines, opening, *_Proof(texts).lines(claims), "  });"]


def size_tests(asked: Asked, arguments: Sequence[Expression]) -> list[str]:
    """Only `pullback` asks what covers an array. Here that guard means "is it at most this size?"."""
    tests = []
    for guard, answer in asked:
        if answer and guard.kind == "covered":
            assert not any(reach.element for reach in guard.reaches)
            tests.append(f"{arguments[guard.array]}.within({guard.element_size})")
    return tests


def _symbols_of(guard: Guard) -> Iterable[int]:
    yield from guard.extents
    for reach in guard.reaches:
        forms = [reach.element, *(claim[0] for claim in reach.provided)]
        for step in reach.steps:
            forms += [step.dividend, step.divisor] if isinstance(step, Division) else [step.at_least_zero]
            forms += [claim[0] for claim in step.provided]
        yield from (symbol for form in forms for _, _, symbols in form for symbol in symbols)


class _Proof:
    """Names each part once, as the accesses of a kernel share most of their guards."""

    def __init__(self, symbols: dict[int, str]) -> None:
        self.symbols = symbols
        self.variables: dict[int, str] = {}
        self.named: dict[tuple[str, str], str] = {}

    def lines(self, claims: Sequence[Guard]) -> list[str]:
        proofs = list(map(self.proof, claims))
        variables = ", ".join(f"{name} = variable({number})" for number, name in sorted(self.variables.items()))
        statements = [
            f"using {', '.join(f'rg::proof::{name}' for name in _USED)};",
            *[f"const Form {variables};"] * bool(variables),
            *(f"const {kind} {name} = {text};" for (kind, text), name in self.named.items()),
            f"return {' && '.join(dict.fromkeys(proofs))};",
        ]
        return [wrapped(statement, 4) for statement in statements]

    def proof(self, claim: Guard) -> str:
        extents = self.name("Extents", _list(self.symbols[at] for at in claim.extents))
        reaches = _list(map(self.reach, claim.reaches))
        return f"prove(Claim::{_CLAIMS[claim.kind]}, {extents}, {str(claim.per_block).lower()}, {reaches})"

    def name(self, kind: str, text: str) -> str:
        count = sum(known == kind for known, _ in self.named)
        return self.named.setdefault((kind, text), f"{kind.lower()}_{count + 1}")

    def reach(self, reach: Reach) -> str:
        parts = [
            self.form(reach.element),
            self.provided(reach.provided),
            _list(map(self.step, reach.steps)),
            _list(reach.loops),
            _list(map(_list, reach.arms)),
        ]
        return self.name("Reach", _list(parts))

    def step(self, step: Inequality | Division) -> str:
        if isinstance(step, Inequality):
            return self.name("Step", _list([self.form(step.at_least_zero), self.provided(step.provided)]))
        parts = [self.form(step.dividend), self.provided(step.provided), step.quotient, self.form(step.divisor)]
        return self.name("Step", _list(parts))

    def provided(self, claims: Iterable[Within]) -> str:
        texts = (f"fits<{_TYPES[low, high]}>({self.form(form)})" for form, low, high in claims)
        return _list(dict.fromkeys(self.name("Within", text) for text in texts))

    def form(self, linear: Linear) -> str:
        text = ""
        for variable, factor, symbols in sorted(linear, key=lambda term: (term[0] == ONE, term[1] < 0)):
            parts = [self.variable(variable)] if variable != ONE else []
            parts += [self.symbols[symbol] for symbol in symbols]
            if abs(factor) > I64.highest:  # too large to claim anything of, as this product is too
                parts += [str(I64.highest)] * 2
            elif abs(factor) != 1 or not parts:
                parts.append(str(abs(factor)))
            if variable == ONE and (len(parts) > 1 or not text):
                parts[0] = f"Form({parts[0]})"
            text += (f" {'-' if factor < 0 else '+'} " if text else "-" * (factor < 0)) + " * ".join(parts)
        return text or "Form()"

    def variable(self, number: int) -> str:
        kind = "iteration" if number < 1000 else "remainder" if number % 2 else "quotient"
        return self.variables.setdefault(number, _INDICES[number] if number < len(_INDICES) else f"{kind}_{number}")


def _list(items: Iterable[object]) -> str:
    return f"{{{', '.join(map(str, items))}}}"
