"""Reads the text that `ir.printer.show` prints, so that a pass can be tested from IR to IR.

`check` is for a pass over a region, and `check_launch` for one over a launch. Where neither fits, use `parse` or
`parse_launch`, and then `assert_is` or `assert_launch_is`. Values' names, layout and `#` comments are not compared.
"""

import ast
import re

import pytest

from retrograde.compiler.autodiff.adjoints import ShadowBuffer
from retrograde.compiler.passes.prune import prune
from retrograde.compiler.passes.simplify import simplify
from retrograde.ir import ops
from retrograde.ir.builder import ZERO
from retrograde.ir.core import (
    FALSE,
    NULL,
    TRUE,
    AdjointOf,
    Buffer,
    Function,
    Op,
    Region,
    Space,
    Value,
    const,
    defined_in,
    free_in,
)
from retrograde.ir.launch import Launch, parallel, triple
from retrograde.ir.printer import show
from retrograde.ir.types import I32, I64, U32, Scalar
from retrograde.ir.verify import verify

_TOKEN = re.compile(
    r"""b?'(?:\\.|[^'\\])*'|b?"(?:\\.|[^"\\])*"|#.*|%(?:\[\d+\]|[\w.])+|[-^]?[\w.]+(?:[-+]\d+)?|\n|\S"""
)
_WORDS = {"true": TRUE, "false": FALSE, "null": NULL}
_SCALARS = {repr(scalar): scalar for scalar in Scalar}
_BUFFER = Buffer("", Space.GLOBAL, I32)

# What each operation's attributes are where the text does not give them. One that is not here has none.
_BLANK = {
    type(op): vars(op)
    for op in (
        ops.Apply("", [], I32),
        ops.Opaque("", "", [], [], "none"),
        ops.Load(_BUFFER, ZERO, I32),
        ops.Store(_BUFFER, ZERO, ZERO),
        ops.Atomic("", _BUFFER, ZERO, [ZERO]),
        ops.Accumulate(_BUFFER, ZERO, ZERO),
        ops.Take(_BUFFER, ZERO, I32),
        ops.Vector("store", ops.Load(_BUFFER, ZERO, I32), 0, []),
        ops.Barrier(),
        ops.WarpAccumulate([ops.Accumulate(_BUFFER, ZERO, ZERO)], 0),
        ops.If(TRUE, Region()),
        ops.Loop(ZERO, TRUE, [], Region()),
        ops.Parallel("blocks", [], Region()),
        ops.Custom("", [], Region(), Region()),
        ops.Offset(NULL, ZERO, 0),
        ops.LaunchValue("threadIdx", 0),
        ops.While(Region(yields=[TRUE]), Region(), test_first=False),
    )
}


def check(run, before, after=None):
    """`run` takes the region `before`, and must leave valid IR that is `after`, or else still `before`."""
    function = parse(before)
    verify(function)
    run(function.body)
    assert_is(function, after or before)


def check_launch(run, before, after=None, grid=(None, None, None), block=(None, None, None)):
    """As `check`, where `run` takes the launch that `parse_launch` gives."""
    launch = parse_launch(before, grid, block)
    verify(launch.function)
    run(launch)
    assert_launch_is(launch, after or before)


def cleaned(run):
    """The pass, and then the two that clear up after all others."""

    def run_and_clean(subject):
        run(subject)
        body = subject.body if isinstance(subject, Launch) else subject
        simplify(body)
        prune(body)

    return run_and_clean


def parse(text, name="f", callees=()):
    """A function, which may call itself and `callees`."""
    function = Function(name, Region())
    function.body = _Parser(text, {}, [function, *callees]).whole()
    return function


def parse_launch(text, grid=(None, None, None), block=(None, None, None)):
    """`text` is a thread's code, and its parameters are the kernel's. An extent of None is left a parameter.

    It may use `%thread_x`, `%block_x`, `%block_dim_x`, `%grid_dim_x` and their kin, and shared arrays with no `Alloc`.
    """
    dims, shared_bytes = [*triple("grid_dim"), *triple("block_dim")], Value(I64, "shared_mem")
    extents = [const(U32, size) if size else dim for size, dim in zip((*grid, *block), dims, strict=True)]
    launch = Launch(Function("f", Region([*dims, shared_bytes], [parallel("f", extents[:3], extents[3:])])))
    known = {f"%{value.name}": value for value in (*launch.params, *launch.block_index, *launch.thread_index)}
    body = _Parser(text, known, []).whole()
    launch.params.extend(body.params)
    launch.body.ops, launch.body.yields = body.ops, body.yields
    shared = [value for value in free_in(body.ops) if type(value) is Buffer and value.space is Space.SHARED]
    launch.blocks.body.ops[:0] = [ops.Alloc(buffer, None if buffer.size else shared_bytes) for buffer in shared]
    return launch


def assert_is(function, text):
    """The function is valid, and is what `text` says."""
    verify(function)
    callees = [call.callee for call in function.body.find(ops.Call)]
    assert_same(function.body, parse(text, callees=callees).body)


def assert_launch_is(launch, text):
    """The launch is valid, and its threads' code is what `text` says."""
    verify(launch.function)
    assert_same(thread_code(launch), thread_code(parse_launch(text)))


def thread_code(launch):
    return Region(launch.arguments, launch.body.ops, launch.body.yields)


def assert_same(found, expected):
    """For regions, which need not be valid."""
    if _without_names(found) != _without_names(expected):
        pytest.fail(f"expected\n{show(expected)}\nfound\n{show(found)}")


def _without_names(region):
    """Only the scalars that come from outside, such as a thread's index, are told apart by name."""
    buffers = [value for value in free_in(region.ops) if isinstance(value, Buffer)]
    buffers += [buffer.primal for buffer in buffers if hasattr(buffer, "primal")]
    names = {value: value.name for value in (*region.params, *defined_in(region.ops), *buffers)}
    for value in names:
        value.name = ""
    text = show(region)
    for value, name in names.items():
        value.name = name
    return text


class _Parser:
    def __init__(self, text, known, functions):
        self.tokens = [token for token in _TOKEN.findall(text.strip()) if token[0] != "#"][::-1]
        self.known, self.functions = dict(known), {function.name: function for function in functions}

    def peek(self):
        return self.tokens[-1] if self.tokens else "\n"

    def accept(self, token):
        return self.peek() == token and bool(self.tokens) and self.tokens.pop()

    def expect(self, token):
        assert self.accept(token), f"expected {token!r} before {' '.join(self.tokens[:-12:-1])!r}"

    def listed(self, item, *ends):
        items = []
        while self.peek() not in ends:
            if items:
                self.expect(",")
            items.append(item())
        return items

    def enclosed(self, opening, item, closing):
        if not self.accept(opening):
            return []
        items = self.listed(item, closing)
        self.expect(closing)
        return items

    def whole(self):
        region = self.region()
        assert not self.tokens, f"text is left over: {' '.join(self.tokens[::-1])!r}"
        return region

    def region(self):
        region = Region(self.enclosed("(", self.value, ")"))
        self.expect("{")
        while not self.accept("}"):
            if self.accept("yield"):
                region.yields = self.listed(self.value, "\n", "}")
            elif not self.accept("\n"):
                region.ops.append(self.operation())
        return region

    def operation(self):
        results = []
        if self.peek().startswith("%"):
            results = self.listed(self.value, "=")
            self.expect("=")
        title = self.tokens.pop()
        kind = getattr(ops, title) if title[0].isupper() else ops.Apply
        op = object.__new__(kind)
        vars(op).update(_BLANK.get(kind, {}))
        if kind is ops.Apply:
            op.function = title
        vars(op).update(self.enclosed("[", self.attribute, "]"))
        operands, regions = self.listed(self.value, "\n", "(", "{", "}"), []
        while self.peek() in ("(", "{"):
            regions.append(self.region())
        if kind is ops.If and len(regions) == 1:
            regions.append(Region())
        Op.__init__(op, operands, results, regions)
        if isinstance(op, ops.Access):
            op.type = (results or operands[2:])[0].type
            op.wide = op.wide and ops.Wide(*op.wide)
        if kind is ops.Vector:
            op.reads, op.writes = op.how == "load", op.how != "load"
        if kind is ops.Call:
            op.callee = self.functions[op.callee]
        if getattr(op, "mirror", None):  # the text says only that it has one
            op.mirror = op
        return op

    def attribute(self):
        key = self.tokens.pop()
        if key.startswith("^"):
            return "label", self.known.setdefault(key, ops.Label())
        return key, self.datum() if self.accept("=") else True

    def datum(self):
        if self.peek() in "([":
            return self.enclosed("(", self.datum, ")") or self.enclosed("[", self.datum, "]")
        token = self.tokens.pop()
        return token if token.isidentifier() and token not in ("True", "False") else ast.literal_eval(token)

    def value(self):
        token = self.tokens.pop()
        if token in _WORDS:
            return _WORDS[token]
        if not token.startswith("%"):
            number = int(token) if token.lstrip("-").isdigit() else float(token)
            default = "i32" if isinstance(number, int) else "f32"
            return const(_SCALARS[self.tokens.pop() if self.accept(":") else default], number)
        if self.accept(":"):
            self.known.setdefault(token, self.of_type(re.sub(r"^%\d*|\.\d+$", "", token)))
        assert token in self.known, f"{token} needs a type where it is first mentioned"
        return self.known[token]

    def of_type(self, name):
        kind = self.tokens.pop()
        if kind in _SCALARS:
            return Value(_SCALARS[kind], name)
        if kind[0].isupper():
            (primal,) = self.enclosed("[", self.value, "]")
            if kind == "AdjointOf":
                return AdjointOf(primal)
            if kind == "ShadowBuffer":
                return ShadowBuffer(primal, primal.element)
            buffer = _stand_in(kind, name, primal.space, primal.element)
            buffer.primal = primal
            return buffer
        details = dict(self.enclosed("[", self.attribute, "]"))
        element = next((_SCALARS[key] for key in details if key in _SCALARS), None)
        space, _, subclass = kind.partition(".")
        buffer = _stand_in(subclass, name, Space(space), element)
        vars(buffer).update({key: item for key, item in details.items() if key not in _SCALARS})
        return buffer


def _stand_in(subclass, name, space, element):
    """A buffer with only what all buffers have."""
    kinds = {"": Buffer} | {kind.__name__: kind for kind in Buffer.__subclasses__()}
    buffer = object.__new__(kinds[subclass])
    Buffer.__init__(buffer, name, space, element, alignment=element.size if element else 1)
    return buffer
