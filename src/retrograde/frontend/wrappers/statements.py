"""Translates statements. Each loop becomes a `while True`, and a switch a loop of one iteration."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from retrograde.errors import SourceError
from retrograde.frontend.clang.cxx_types import Type
from retrograde.frontend.clang.kinds import Kind
from retrograde.frontend.clang.layout import refusal
from retrograde.frontend.clang.tree import Node
from retrograde.frontend.lower.statements import cases_of
from retrograde.frontend.wrappers import calls, expressions, objects
from retrograde.frontend.wrappers.frame import Place, WrapperFrame, temporary
from retrograde.frontend.wrappers.representation import category, class_name, convert, fields_of, literal, passing
from retrograde.ir.types import BOOL


class WrapperBody(WrapperFrame):
    result: Type | None = None  # None in a constructor
    _continue: Callable[[], None] | None = None

    def value(self, node: Node) -> str:
        return self.place(node).value

    def place(self, node: Node) -> Place:
        try:
            return expressions.place(self, node)
        except SourceError as error:
            return temporary(self.refused(error, node))

    def call(self, node: Node) -> Place:
        return calls.call(self, node)

    def initial(self, type: Type, node: Node) -> str:
        return objects.initial(self, type, node)

    def statement(self, node: Node) -> None:
        outer, self.here = self.here, self.span(node)
        try:
            self._statement(node)
        except SourceError as error:
            self.emit(self.refused(error, node))
        self.here = outer

    def _block(self, statements: Sequence[Node]) -> None:
        for node in statements:
            self.statement(node)

    def _statement(self, node: Node) -> None:
        kind, children = node.kind, node.children
        if node.is_expression:
            self.emit(self.value(node))
        elif kind in (Kind.BLOCK, Kind.EMPTY, Kind.LABEL):
            self._block(children)
        elif kind == Kind.ATTRIBUTED:
            self._block(children[-1:])
        elif kind == Kind.TRY:  # an error passes its handlers and reaches Python
            self.statement(children[0])
        elif kind == Kind.DECLARATIONS:
            for child in children:
                self._declare(child)
        elif kind == Kind.RETURN:
            self._return(node.operands)
        elif kind == Kind.BREAK:
            self.emit("break")
        elif kind == Kind.CONTINUE and self._continue:
            self._continue()
        elif kind == Kind.IF:
            self._if(node, "if")
        elif kind == Kind.SWITCH:
            self._switch(node)
        elif kind == Kind.RANGE_FOR:
            self._range_for(node)
        elif kind == Kind.FOR:
            self._for(node)
        elif kind == Kind.WHILE:
            self._loop(lambda: self._leave_unless(children[:-1]), children[-1], lambda: None)
        elif kind == Kind.DO:
            self._loop(lambda: None, children[0], lambda: self._leave_unless(children[1:]))
        else:
            raise expressions.unsupported(node)

    def _return(self, operands: Sequence[Node]) -> None:
        if self.result is None:
            self.emit("return this[0]")
        elif self.result.is_void:
            self.emit(f"return {self.value(operands[0]) if operands else ''}")
        else:
            self.emit(f"return {self.initial(self.result, operands[0])}")

    # Declarations

    def contents(self, variable: Node) -> str:
        """A new variable's box."""
        type, initializer = variable.type, variable.initializer
        if type.is_reference and initializer:
            return self.initial(type, initializer)
        is_constant = type.const and category(type) == "number" and "constexpr " in variable.printed.partition("=")[0]
        if is_constant and (number := variable.evaluate()) is not None:
            return f"[{literal(number, type)}]"
        return f"[{self.initial(type, initializer) if initializer else objects.default(self, type)}]"

    def _declare(self, node: Node) -> None:
        if node.kind != Kind.VARIABLE and not (node.kind == Kind.UNEXPOSED_DECL and node.initializer):
            return
        if node.ask("Cursor_hasVarDeclGlobalStorage") == 1:
            key = self.file.static_key(node)
            with self.suite(f"if {key!r} not in statics"):
                self.emit(f"statics[{key!r}] = {self.contents(node)}")
            return
        self._bind(node, self.contents(node))

    def _bind(self, node: Node, box: str) -> None:
        name = self.file.fresh(node.name if node.kind == Kind.VARIABLE else "whole")
        self.emit(f"{name} = {box}")
        self.variables[node] = Place(name)
        if node.kind == Kind.UNEXPOSED_DECL:  # `auto [a, b] = whole;`
            parts, type = [child for child in node.children if child.kind == Kind.UNEXPOSED_DECL], node.type.referent
            keys = range(len(parts)) if category(type) == "sequence" else [key for key, _ in fields_of(type)]
            self.variables |= {part: Place(f"{name}[0]", repr(key)) for part, key in zip(parts, keys, strict=True)}

    def _test(self, header: Sequence[Node]) -> str:
        """A condition, after the variable that it declares."""
        for variable in header[:-1]:
            self._declare(variable)
        return self.value(header[-1])

    # Control

    def _if(self, node: Node, keyword: str) -> None:
        children = node.children
        variable = children[:1] if children[0].kind == Kind.VARIABLE else []
        rest = children[len(variable) :]
        if len(rest) > 2 and (
            not rest[0].is_expression
            or (rest[1].is_expression and rest[1].type.scalar is BOOL and len(self.parse.clauses(node)) > 1)
        ):
            self.statement(rest[0])
            rest = rest[1:]
        test, *arms = rest
        with self.suite(f"{keyword} {self._test([*variable, test])}"):
            self._block(arms[:1])
        if arms[1:] and arms[1].kind == Kind.IF and arms[1].children[0].is_expression and self._is_plain(arms[1]):
            self.here = self.span(arms[1])
            self._if(arms[1], "elif")  # Python allows 100 levels of indentation
        elif arms[1:]:
            with self.suite("else"):
                self.statement(arms[1])

    def _is_plain(self, branch: Node) -> bool:
        return len(branch.children) < 3 or not branch.children[1].is_expression or len(self.parse.clauses(branch)) == 1

    def _leave_unless(self, header: Sequence[Node]) -> None:
        if header:
            with self.suite(f"if not {self._test(header)}"):
                self.emit("break")

    def _loop(self, before: Callable[[], None], body: Node, after: Callable[[], None]) -> None:
        def next_iteration() -> None:
            after()
            self.emit("continue")

        outer, self._continue = self._continue, next_iteration
        with self.suite("while True"):
            before()
            self.statement(body)
            after()
        self._continue = outer

    def _for(self, node: Node) -> None:
        *header, body = node.children
        variable = [child for child in header if child.kind == Kind.VARIABLE]
        header = [child for child in header if child.kind != Kind.VARIABLE]
        present = [bool(header)] * 3 if len(header) in (0, 3) else self.parse.clauses(node)
        if len(present) != 3 or sum(present) != len(header):
            raise refusal("cannot tell which clauses this `for` has", "Write them out, without macros.")
        start, test, step = ([header.pop(0)] if there else [] for there in present)
        self._block(start)
        self._loop(lambda: self._leave_unless(variable + test), body, lambda: self._block(step))

    def _range_for(self, node: Node) -> None:
        *start, variable, whole, body = node.children
        type = whole.type
        if category(type) != "sequence" and class_name(type) != "c10::ArrayRef":
            raise refusal(f"a range-for over '{type}' is not supported in a wrapper", "Loop over an index.")
        self._block(start)
        items, index = self.file.fresh("items"), self.file.fresh("index")
        self.emit(f"{items}, {index} = {self.value(whole)}, -1")
        held, wanted = type.pointee if type.is_array else type.template_arguments[0], variable.type.referent
        if category(held) == category(wanted) == "number" and held.plain is not wanted.plain:
            box = f"[{convert(f'{items}[{index}]', held, wanted)}]"
        elif passing(held.plain) == passing(wanted.plain) or held.plain is wanted.plain:
            box = f"Address({items}, {index})" if variable.type.is_reference else f"[copy({items}[{index}])]"
        else:
            raise refusal(f"this range-for converts '{held}' to '{wanted}'", "Declare the variable with auto.")

        def take() -> None:
            with self.suite(f"if ({index} := {index} + 1) >= len({items})"):
                self.emit("break")
            self._bind(variable, box)

        self._loop(take, body, lambda: None)

    def _switch(self, node: Node) -> None:
        if len(self.parse.clauses(node)) > 1:
            raise refusal("a statement within a switch's parentheses is not supported", "Move it before the switch.")
        *header, body = node.children
        cases, selector, first, continues = cases_of(body), *map(self.file.fresh, ("selector", "first", "continues"))
        self.emit(f"{selector}, {continues} = {self._test(header)}, False")
        labels = [(label, at) for at, case in enumerate(cases) for label in case.labels]
        chosen = str(next((at for label, at in labels if label.kind == Kind.DEFAULT), len(cases)))
        for label, at in labels:
            bounds = [literal(bound.evaluate() or 0, header[-1].type) for bound in label.children[:-1]]
            chosen = f"{at} if {bounds[0]} <= {selector} <= {bounds[-1]} else {chosen}" if bounds else chosen
        self.emit(f"{first} = {chosen}")

        def leave() -> None:
            self.emit(f"{continues} = True")
            self.emit("break")

        outer, self._continue = self._continue, leave
        with self.suite("for _ in (0,)"):
            for at, case in enumerate(cases):
                with self.suite(f"if {first} <= {at}"):
                    self._block(case.statements)
        self._continue = outer
        if outer:
            with self.suite(f"if {continues}"):
                outer()
