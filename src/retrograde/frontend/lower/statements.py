"""Lowers statements to `If`, `While`, `Scope` and `Jump`."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from typing import NamedTuple

from retrograde.frontend.clang.cxx_types import Type
from retrograde.frontend.clang.kinds import Kind
from retrograde.frontend.clang.layout import refusal
from retrograde.frontend.clang.tree import Node
from retrograde.frontend.lower.assembly import lower_assembly
from retrograde.frontend.lower.expressions import choose, unsupported
from retrograde.frontend.lower.frame import Frame, JumpTarget, Lvalue
from retrograde.frontend.lower.lifetimes import full_expression, leave
from retrograde.frontend.lower.locals import declare
from retrograde.ir.core import FALSE, TRUE, Region, Value, const
from retrograde.ir.ops import Alloc, If, Jump, Scope, While
from retrograde.ir.types import BOOL, I32, POINTER

_MAX_CHAINED_CASES = 16
_JUMPS = {Kind.BREAK: "break", Kind.CONTINUE: "continue"}


def statement(f: Frame, node: Node, unroll: int | None = None) -> None:
    kind, objects = node.kind, len(f.objects)
    if kind == Kind.DECLARATIONS:
        for child in node.children:
            declare(f, child)
        return
    if node.is_expression:
        with full_expression(f):
            f.discard(node)
    elif kind == Kind.BLOCK:
        block(f, node.children)
    elif kind == Kind.ATTRIBUTED and node.children:
        statement(f, node.children[-1], _unroll_count(f, node))
    elif kind != Kind.EMPTY:
        f.at(node)
        _control(f, node, unroll)
    if kind != Kind.LABEL:  # what follows a label belongs to the block round it
        leave(f, len(f.objects) if _has_jumped(f.b.region) else objects)
        del f.objects[objects:]


def _control(f: Frame, node: Node, unroll: int | None) -> None:
    kind = node.kind
    if kind in _LOOPS:
        _LOOPS[kind](f, node, unroll)
    elif kind == Kind.IF:
        _if(f, node)
    elif kind == Kind.SWITCH:
        _switch(f, node)
    elif kind == Kind.RETURN:
        for operand in node.operands:
            with full_expression(f):
                f.initialize(f.result, operand) if f.result else f.discard(operand)
        _jump(f, "return")
    elif kind in _JUMPS:
        _jump(f, _JUMPS[kind])
    elif kind == Kind.GOTO:
        _jump(f, node.children[0].name)
    elif kind == Kind.LABEL or (kind == Kind.TRY and f.program.on_host):  # a `throw` ends the run, uncaught
        statement(f, node.children[0])
    elif kind == Kind.ASM:
        lower_assembly(f, node)
    elif kind in (Kind.CASE, Kind.DEFAULT):
        raise refusal("a case label within another statement is not supported")
    else:
        raise unsupported(f, node)


def _has_jumped(region: Region) -> bool:
    return bool(region.ops) and isinstance(region.ops[-1], Jump)


def block(f: Frame, statements: Sequence[Node]) -> None:
    """A `goto` leaves a scope that ends at its label."""
    last_label = max((at for at, node in enumerate(statements) if node.kind == Kind.LABEL), default=0)
    if last_label:
        with scope(f, statements[last_label].name, hoisting=True):
            block(f, statements[:last_label])
    for node in statements[last_label:]:
        if _has_jumped(f.b.region) and node.kind != Kind.DECLARATIONS:
            continue
        jump = f.b.region.ops.pop() if _has_jumped(f.b.region) else None  # a later label may use what is declared
        with f.b.inside(Region() if jump else f.b.region) as region:
            statement(f, node)
        if jump:
            _hoist(f, region)
            f.b.add(jump)


@contextmanager
def scope(f: Frame, name: str, hoisting: bool = False) -> Iterator[None]:
    """What is lowered within may jump to its end by `name`."""
    outer, target, span = f.targets, JumpTarget(len(f.objects)), f.b.span
    f.targets = {**outer, name: target}
    with f.b.inside() as body:
        yield
    f.targets = outer
    last = body.ops[-1] if body.ops else None
    if isinstance(last, Jump) and last.label is target.label:
        body.ops.pop()
        target.jumps -= 1
    if not target.jumps:
        f.b.region.ops += body.ops
        return
    if hoisting:
        _hoist(f, body)
    f.b.span = span
    f.b.add(Scope(target.label, body))


def _hoist(f: Frame, region: Region) -> None:
    """Move a region's variables out in front of it, for C++ lets later code see them."""
    f.b.region.ops += [op for op in region.ops if isinstance(op, Alloc)]
    region.ops = [op for op in region.ops if not isinstance(op, Alloc)]


def _jump(f: Frame, name: str) -> None:
    if name not in f.targets:
        raise refusal("this jump is not supported: it may only go forwards, and out of statements", "Write a loop.")
    if len(f.objects) > f.targets[name].objects and name not in ("return", *_JUMPS.values()):
        raise refusal("a goto near a variable with a destructor is not supported", "Use return or break.")
    leave(f, f.targets[name].objects)
    f.targets[name].jumps += 1
    f.b.add(Jump(f.targets[name].label))


def _declare_condition(f: Frame, children: list[Node]) -> list[Node]:
    """The children after the variable of `if (T x = ...)`."""
    if children[0].kind != Kind.VARIABLE:
        return children
    declare(f, children[0])
    return children[1:]


def _if(f: Frame, node: Node) -> None:
    children = node.children
    variable = children[:1] if children[0].kind == Kind.VARIABLE else []
    rest = children[len(variable) :]
    if len(rest) > 2 and (
        not rest[0].is_expression
        or (rest[1].is_expression and rest[1].type.scalar is BOOL and len(f.parse.clauses(node)) > 1)
    ):
        statement(f, rest[0])
        rest = rest[1:]
    choose(f, node, f.statement, _declare_condition(f, variable + rest))


# Loops


def _unroll_count(f: Frame, node: Node) -> int | None:
    """A count that is not a literal is left to the C++ compiler."""
    text = f.parse.rest_of_line(node) or f.parse.text(node)
    match = re.search(r"\b(no)?unroll\b[ \t(]*(\w*)", text.partition("//")[0])
    if not match or match[1]:
        return match and 1
    return int(match[2]) if match[2].isdigit() else None if match[2] else 0


def _loop(
    f: Frame,
    test: Callable[[], Value],
    body: Callable[[], None],
    step: Callable[[], None] = lambda: None,
    *,
    test_first: bool = True,
    unroll: int | None = None,
) -> None:
    with scope(f, "break"):
        with f.nested() as condition:
            condition.yields = [test()]
        _hoist(f, condition)
        with f.nested() as repeated:
            with scope(f, "continue"):
                body()
            if not _has_jumped(repeated):
                step()
        if condition.yields == [FALSE] and not condition.ops and not test_first:  # a macro's `do { } while (0)`
            f.b.region.ops += repeated.ops
        else:
            f.b.add(While(condition, repeated, test_first, unroll))


def _while(f: Frame, node: Node, unroll: int | None) -> None:
    *header, body = node.children
    _loop(f, lambda: f.value(_declare_condition(f, header)[0]), lambda: statement(f, body), unroll=unroll)


def _do(f: Frame, node: Node, unroll: int | None) -> None:
    body, test = node.children
    _loop(f, lambda: f.value(test), lambda: statement(f, body), test_first=False, unroll=unroll)


def _for(f: Frame, node: Node, unroll: int | None) -> None:
    *header, body = node.children
    variable = [child for child in header if child.kind == Kind.VARIABLE]
    header = [child for child in header if child.kind != Kind.VARIABLE]
    present = [bool(header)] * 3 if len(header) in (0, 3) else f.parse.clauses(node)
    if len(present) != 3 or sum(present) != len(header):
        raise refusal("cannot tell which clauses this `for` has", "Write them out, without macros.")
    start, test, step = ([header.pop(0)] if there else [] for there in present)
    block(f, start)
    f.at(node)
    _loop(
        f,
        lambda: f.value(_declare_condition(f, variable + test)[0]) if test else TRUE,
        lambda: statement(f, body),
        lambda: block(f, step),
        unroll=unroll,
    )


def _hidden_variable(node: Node | None, prefix: str) -> Node:
    names = (inner.referenced for inner in node.walk() if inner.kind == Kind.NAME) if node else ()
    found = next((named for named in names if named and named.name.startswith(prefix)), None)
    if found is None:
        raise refusal("this range is not supported", "Loop over an index.")
    return found


def _method(record: Type, name: str, parameters: int) -> Node:
    """One that a range-for calls. Clang has instantiated only the overload that it chose."""
    found = [m for m in record.methods if m.name == name and len(m.arguments) == parameters and m.definition]
    found = [method for method in found if bool(method.ask("CXXMethod_isConst")) == record.const] or found
    if len(found) != 1:
        raise refusal(f"a range-for needs '{record}' to have one method {name}", "Loop over an index.")
    return found[0]


def _range_for(f: Frame, node: Node, unroll: int | None) -> None:
    """libclang shows the variable, the range and the body. The iterator is found through the first."""
    *start, variable, _, body = node.children
    block(f, start)
    iterator = _hidden_variable(variable.initializer, "__begin")
    whole = _hidden_variable(iterator.initializer, "__range")
    declare(f, whole)
    declare(f, iterator)
    cursor, sequence = f.variable(iterator), f.variable(whole)
    assert cursor and sequence

    def run_body() -> None:
        declare(f, variable)
        statement(f, body)

    if sequence.type.is_array:
        counter, length = f.b.cell("i", const(I32, 0)), sequence.type.length

        def advance() -> None:
            f.b.store(counter, f.b.apply("add", f.b.load(counter, I32), 1))
            _advance(f, cursor)

        _loop(f, lambda: f.b.apply("lt", f.b.load(counter, I32), length), run_body, advance, unroll=unroll)
        return
    end = _method(sequence.type, "end", 0)
    last = f.allocate(end.type.result)
    found = f.invoke(end, [sequence.address], into=last.address)
    if found and not last.type.is_aggregate:
        f.store(last, found)
    _loop(f, lambda: _differ(f, cursor, last), run_body, lambda: _advance(f, cursor), unroll=unroll)


def _differ(f: Frame, cursor: Lvalue, last: Lvalue) -> Value:
    if cursor.type.scalar is POINTER:
        return f.b.apply("ne", f.load(cursor), f.load(last))
    result = f.invoke(_method(cursor.type, "operator!=", 1), [cursor.address, last.address])
    assert result
    return result


def _advance(f: Frame, cursor: Lvalue) -> None:
    if cursor.type.scalar is POINTER:
        f.store(cursor, f.b.element(f.load(cursor), const(I32, 1), cursor.type.pointee.size))
    else:
        f.invoke(_method(cursor.type, "operator++", 0), [cursor.address])


_LOOPS = {Kind.WHILE: _while, Kind.DO: _do, Kind.FOR: _for, Kind.RANGE_FOR: _range_for}


# Switch


class _Case(NamedTuple):
    labels: list[Node]
    statements: list[Node]


def cases_of(body: Node) -> list[_Case]:
    """Stacked labels nest in the tree, and the statements after the first are the outermost label's siblings."""
    cases = [_Case([], [])]
    for node in body.children if body.kind == Kind.BLOCK else [body]:
        if node.kind in (Kind.CASE, Kind.DEFAULT):
            cases.append(_Case([], []))
        while node.kind in (Kind.CASE, Kind.DEFAULT):
            cases[-1].labels.append(node)
            node = node.children[-1]
        cases[-1].statements.append(node)
    return cases


def _switch(f: Frame, node: Node) -> None:
    if len(f.parse.clauses(node)) > 1:
        raise refusal("a statement within a switch's parentheses is not supported", "Move it before the switch.")
    test, body = _declare_condition(f, node.children)
    selector = f.value(test)
    cell = f.b.cell("selector", selector)
    cases = cases_of(body)
    numbered = [label for case in cases for label in case.labels if label.kind == Kind.CASE]

    def matches(labels: list[Node]) -> Value:
        value = f.b.load(cell, selector.type)
        tests = [
            _matches(f, value, label) if label.kind == Kind.CASE else f.b.apply("not", matches(numbered))
            for label in labels
        ]
        return reduce(lambda a, b: f.b.apply("or", a, b), tests) if tests else FALSE

    with scope(f, "break"):
        runs: list[list[tuple[list[Node], Region]]] = [[]]  # cases that fall through to one another
        for case in cases:
            with f.nested() as region:
                block(f, case.statements)
            _hoist(f, region)
            if case.labels:
                runs[-1].append(((runs[-1][-1][0] if runs[-1] else []) + case.labels, region))
                if _ends_case(f, region):
                    runs.append([])
        outer = f.b.region
        for run in filter(None, runs):
            with f.b.inside() as taken:
                for labels, region in run[:-1]:
                    f.b.add(If(matches(labels), region))
                taken.ops += run[-1][1].ops
            choice = f.b.add(If(matches(run[-1][0]), taken))
            if len(runs) <= _MAX_CHAINED_CASES:
                f.b.region = choice.regions[1]
        f.b.region = outer


def _ends_case(f: Frame, region: Region) -> bool:
    """Whether it never falls through. A last `break` is dropped, for no later case can match."""
    last = region.ops[-1] if region.ops else None
    if isinstance(last, Jump) and last.label is f.targets["break"].label:
        region.ops.pop()
        f.targets["break"].jumps -= 1
    return isinstance(last, Jump)


def _matches(f: Frame, selector: Value, label: Node) -> Value:
    low, *high = (const(selector.type, bound.evaluate() or 0) for bound in label.children[:-1])
    if not high:
        return f.b.apply("eq", selector, low)
    return f.b.apply("and", f.b.apply("le", low, selector), f.b.apply("le", selector, high[0]))
