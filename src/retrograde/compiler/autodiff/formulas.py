"""Builds the formulas of the table of partials as IR."""

from __future__ import annotations

import ast
import functools
import math
import operator
from typing import NamedTuple

from retrograde.compiler.autodiff.partials import HELPERS, PARTIALS, rule_name
from retrograde.ir.builder import Builder
from retrograde.ir.core import TRUE, Const, Value, const
from retrograde.ir.numbers import Number
from retrograde.ir.ops import Apply, applied
from retrograde.ir.types import BOOL, F32, Scalar, computed_as

_CONSTANTS = {
    "PI": math.pi,
    "ROOT_PI": math.sqrt(math.pi),
    "ROOT_2PI": math.sqrt(2 * math.pi),
    "LN2": math.log(2),
    "LN10": math.log(10),
}
_ARITHMETIC = {
    ast.Add: ("add", operator.add),
    ast.Sub: ("sub", operator.sub),
    ast.Mult: ("mul", operator.mul),
    ast.Div: ("div", operator.truediv),
}
_COMPARISONS = {ast.Lt: "lt", ast.LtE: "le", ast.Eq: "eq", ast.NotEq: "ne", ast.Gt: "lt", ast.GtE: "le"}
_FAST = ("sin", "cos", "pow", "log")  # the slope of a fast intrinsic is made of fast intrinsics


class Term(NamedTuple):
    """`value` where `condition` holds, and exactly zero elsewhere. If `finite`, a zero `d` gave a zero `value`."""

    value: Value
    condition: Value
    finite: bool


@functools.cache
def _formulas(text: str) -> list[ast.expr]:
    tree = ast.parse(text, mode="eval").body
    return list(tree.elts) if isinstance(tree, ast.Tuple) else [tree]


def _is_zero(node: ast.expr) -> bool:
    return isinstance(node, ast.Constant) and node.value == 0


def differentiable_operands(op: Apply) -> list[int] | None:
    """The positions of the operands that have a partial, or None if the function has no rule."""
    name = rule_name(op.function)
    if name is None:
        return None
    formulas = _formulas(PARTIALS[name])
    return [at for at, formula in enumerate(formulas) if not _is_zero(formula) and op.operands[at].type.is_float]


def term(b: Builder, op: Apply, position: int, d: Value) -> Term:
    """`d` times the partial of `op` by one operand, in the type of `d`."""
    name, operands = rule_name(op.function) or "", op.operands
    if name == "div" and position == 1 and isinstance(operands[0], Const) and operands[0].value == 1:
        name, operands, position = "rcp", operands[1:], 0
    formula = _formulas(PARTIALS[name])[position]
    names: dict[str, Value | Number] = {**dict(zip("xyzw", operands, strict=False)), "r": op.result, "d": d}
    evaluator = _Evaluator(b, computed_as(d.type), names, fast=op.function.startswith("__"))
    condition: Value = TRUE
    if isinstance(formula, ast.IfExp) and _is_zero(formula.orelse):
        condition, formula = evaluator.value(formula.test), formula.body
    used = [names.get(node.id, 0) for node in ast.walk(formula) if isinstance(node, ast.Name) and node.id != "d"]
    plain = all(isinstance(value, Const) and math.isfinite(value.value) and value.value for value in used)
    return Term(evaluator.value(formula), condition, plain)


class _Evaluator:
    def __init__(self, b: Builder, type: Scalar, names: dict[str, Value | Number], fast: bool = False) -> None:
        self.b, self.type, self.fast = b, type, fast
        self.names = {**_CONSTANTS, "SINGLE": type is F32, **names}

    def value(self, node: ast.expr) -> Value:
        result = self.visit(node)
        return result if isinstance(result, Value) else const(self.type, result)

    def visit(self, node: ast.expr) -> Value | Number:
        b = self.b
        match node:
            case ast.Constant(value=int() | float() as number):
                return number
            case ast.Name(id=name):
                return self.names[name]
            case ast.UnaryOp(op=sign, operand=operand):
                inner = self.visit(operand)
                if isinstance(inner, Value):
                    return b.apply("not" if isinstance(sign, ast.Not) else "neg", inner)
                return -inner
            case ast.BinOp(left=left, op=symbol, right=right):
                pair = self.visit(left), self.visit(right)
                function, on_numbers = _ARITHMETIC[type(symbol)]
                return b.apply(function, *pair) if any(isinstance(v, Value) for v in pair) else float(on_numbers(*pair))
            case ast.BoolOp(op=connective, values=[left, right]):
                return self.logic("and" if isinstance(connective, ast.And) else "or", left, right)
            case ast.Compare(left=left, ops=[relation], comparators=[right]):
                order = -1 if isinstance(relation, ast.Gt | ast.GtE) else 1
                return b.apply(_COMPARISONS[type(relation)], *[self.visit(left), self.visit(right)][::order])
            case ast.IfExp(test=test, body=then, orelse=otherwise):
                condition = self.value(test)
                if isinstance(condition, Const):
                    return self.visit(then if condition.value else otherwise)
                return b.apply("select", condition, self.value(then), self.value(otherwise))
            case ast.Call(func=ast.Name(id=function), args=arguments):
                return self.call(function, [self.value(argument) for argument in arguments])
        raise AssertionError(ast.dump(node))

    def logic(self, connective: str, left: ast.expr, right: ast.expr) -> Value:
        """A side that is known leaves no test behind, so that a literal operand costs nothing."""
        decisive = const(BOOL, connective == "or")
        first = self.value(left)
        if isinstance(first, Const):
            return first if first is decisive else self.value(right)
        second = self.value(right)
        if isinstance(second, Const):
            return second if second is decisive else first
        return self.b.apply(connective, first, second)

    def call(self, function: str, arguments: list[Value]) -> Value:
        if function == "varies":
            (source,) = applied(arguments[0], "cast") or arguments
            return const(BOOL, source.type.is_float and not isinstance(source, Const))
        if function in HELPERS:
            helper = _Evaluator(self.b, self.type, dict(zip("xy", arguments, strict=False)), self.fast)
            return helper.value(_formulas(HELPERS[function])[0])
        if self.type is F32:
            function = f"__{function}f" if self.fast and function in _FAST else f"{function}f"
        return self.b.apply(function, *arguments, type=self.type)
