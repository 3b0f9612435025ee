"""The conditions under which a variant holds, as the body of a C++ function."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from retrograde.aot.host_text import Integers
from retrograde.compiler.codegen.expressions import EQUALITY, UNARY, Expression, literal, negation
from retrograde.ir.core import const
from retrograde.ir.launch import AXES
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
    out = _GuardPrinter(symbols, inputs)
    tests = [(out.of(guard.symbol), answer) for guard, answer in asked if guard.kind == "true"]
    parts = [(text if answer else negation(text)).within(EQUALITY) for text, answer in tests]
    if claims := [guard for guard, answer in asked if answer and guard.kind in _CLAIMS]:
        parts.append(out.proof(claims))
    return [*out.statements, f"return {' && '.join(dict.fromkeys(parts))};"] if parts else []


def size_tests(asked: Asked, arguments: Sequence[Expression]) -> list[str]:
    return [
        f"{arguments[guard.array]}.within({guard.size})" for guard, answer in asked if answer and guard.kind == "small"
    ]


class _GuardPrinter(Integers):
    """Names each part of a proof once, as the accesses of a kernel share most of their inequalities."""

    def __init__(self, symbols: Sequence[Symbol], inputs: Sequence[Expression]) -> None:
        super().__init__(_INDICES)
        self.symbols, self.inputs = symbols, inputs
        self.known: dict[int, Expression] = {}
        self.key: dict[str, None] = {}  # the numbers that the proof's answer depends on
        self.variables: dict[int, str] = {}
        self.named: dict[tuple[str, str], str] = {}

    def of(self, symbol: int) -> Expression:
        function, operands, source, type = self.symbols[symbol]
        if function in ("input", "literal"):
            return self.inputs[operands[0]] if function == "input" else literal(const(type, operands[0]))
        if symbol not in self.known:
            given = [self.symbols[at].operands[0] if self.is_literal(at) else self.of(at) for at in operands]
            self.known[symbol] = self.compute("", function, given, source, type)
        return self.known[symbol]

    def is_literal(self, symbol: int) -> bool:
        return self.symbols[symbol].function == "literal"

    def number(self, symbol: int) -> str:
        text = self.of(symbol).within(UNARY)
        if not self.is_literal(symbol):
            self.key[text] = None
        return text

    def proof(self, claims: Sequence[Guard]) -> str:
        proofs = list(map(self.claim, claims))
        statements = [f"using {', '.join(f'rg::proof::{name}' for name in _USED)};"]
        statements += [f"const Form {name} = variable({number});" for number, name in sorted(self.variables.items())]
        statements += [f"const {kind} {name} = {text};" for (kind, text), name in self.named.items()]
        statements.append(f"return {' && '.join(dict.fromkeys(proofs))};")
        return "\n  ".join([f"rg::proof::remembered({_list(self.key)}, [&] {{", *statements]) + "\n})"

    def claim(self, claim: Guard) -> str:
        extents = self.name("Extents", _list(map(self.number, claim.extents)))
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
            parts += map(self.number, symbols)
            if abs(factor) > I64.highest:  # too large to claim anything of, as this product is too
                parts += [str(I64.highest)] * 2
            elif abs(factor) != 1 or not parts:
                parts.append(str(abs(factor)))
            if variable == ONE and (len(parts) > 1 or not text):
                parts[0] = f"Form({parts[0]})"
            signs = (" + ", " - ") if text else ("", "-")
            text += signs[factor < 0] + " * ".join(parts)
        return text or "Form()"

    def variable(self, number: int) -> str:
        kind = "iteration" if number < 1000 else "remainder" if number % 2 else "quotient"
        return self.variables.setdefault(number, _INDICES[number] if number < len(_INDICES) else f"{kind}_{number}")


def _list(items: Iterable[object]) -> str:
    return f"{{{', '.join(map(str, items))}}}"
