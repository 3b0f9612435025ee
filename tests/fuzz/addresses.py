"""Global arrays and addresses in them. Each array is made just long enough for the accesses that were written."""

from typing import NamedTuple

from fuzz.draft import STEP, Shift

_MOST_INPUTS, _MOST_OUTPUTS = 4, 4


class Array(NamedTuple):
    name: str
    extents: tuple
    strides: tuple
    width: int  # scalars in an element
    start: int
    record: bool  # its elements are of type Pair
    edge: str  # how a shifted index is kept in range, or "" if none is shifted
    narrow: bool  # it holds 16-bit floats


class Coordinate(NamedTuple):
    text: str
    highest: str
    guard: str = ""


def _new_array(d, stem, extents, *, written, overlapping):
    strides, stride = [], "1"
    for extent in reversed(extents):
        strides.insert(0, stride)
        if overlapping and d.oddly(0.2):
            most = d.most(extent)
            pitch = d.size(0, 1, 2, max(most - 1, 0), most, most + 1, most + 3)
        else:
            pitch = f"({extent} + {d.pick(1, 2, 2, 4)})" if d.oddly(0.2) else extent
        stride = pitch if stride == "1" else f"{pitch} * {stride}"
    record = d.oddly(0.1)
    width = 2 if record else d.pick(2, 3, 4) if d.oddly(0.18) else 1
    narrow = bool(d.narrow) and not record and stem != "total" and d.chance(0.6)  # each atomic add would round
    element = "Pair" if record else "narrow" if narrow else "real"
    type = f"{'' if written else 'const '}{element}*{' __restrict__' * d.chance(0.2)}"
    folded = {"regular": 0.3, "cells": 2}.get(d.family, 0.6)
    edges = {"": 3, "halo": 3, "guard": 3, "clamp": folded, "wrap": folded, "mirror": folded / 2}
    edge = d.weighted(edges) if overlapping else ""
    start = d.weighted({0: 12, 1: 1, 4: 1})
    return Array(d.parameter(stem, type), tuple(extents), tuple(strides), width, start, record, edge, narrow)


def _element(d, array, coordinates):
    def address(parts):
        terms = [part if by == "1" else f"{part} * {by}" for part, by in zip(parts, array.strides, strict=True)]
        return " + ".join([*terms, *[str(array.start)] * bool(array.start)]) or "0"

    index = address([each.text for each in coordinates])
    d.reach(array.name, f"({address([each.highest for each in coordinates])} + 1) * {array.width}")
    if array.record:
        return f"{array.name}[{index}].{d.pick('u', 'v')}"
    if array.width > 1:
        return f"{array.name}[({index}) * {array.width} + {d.random.randrange(array.width)}]"
    return f"{array.name}[{index}]"


def table_entry(d, scope):
    """An integer from memory, in 0..6."""
    axis = d.pick(*scope.axes)
    d.declared["table"] = "const int*"
    d.reach("table", axis.extent)
    return f"table[{axis.name}]"


def _coordinate(d, scope, axis, edge):
    name, extent, last = axis.name, axis.extent, f"({axis.extent} - 1)"
    if d.chance(0.01 if d.regular else 0.06 + d.wild / 8):
        other = d.pick(*scope.axes)
        return d.pick(
            Coordinate(f"({last} - {name})", last),
            Coordinate(f"({name} / 2)", f"({last} / 2)"),
            Coordinate(f"({name} % 3)", "2"),
            Coordinate(f"(2 * {name})", f"(2 * {last})"),
            Coordinate(f"(({name} + {table_entry(d, scope)}) % {extent})", last),
            Coordinate(table_entry(d, scope), "6"),
            Coordinate("0", "0"),
            Coordinate(f"({name} / {STEP})", last),
            Coordinate(f"({name} + {other.name})", f"({last} + {other.extent} - 1)"),
            Coordinate(f"({name} - {other.name})", last, f"{name} >= {other.name}"),
            Coordinate(f"({name} ^ 1)", extent),
        )
    if not edge or d.chance(0.3):
        return Coordinate(name, last)
    step = d.pick(-2, -1, -1, 1, 1, 2)
    shift = Shift(f"{'+' if step > 0 else '-'} {abs(step)}", str(max(-step, 0)), str(max(step, 0)))
    if d.chance(0.08):
        shift = Shift(f"+ {d.size(-2, -1, 0, 1, 3, literal=0)}", "2", "3")
    if usable := [each for each in scope.shifts if name not in each.text.split()]:
        shift = d.pick(*usable) if d.chance(0.8) else shift
    scale = d.pick(" * 2", " * 2", f" * {STEP}") if d.oddly(0.05 if d.regular else 0.13) else ""
    if edge == "halo":
        lift = "" if d.most(shift.below) <= axis.low else f" + {shift.below}"
        return Coordinate(f"({name}{scale} {shift.text}{lift})", f"({last}{scale} + {shift.above}{lift})")
    moved = f"({name if d.index_type == 'int' else f'(int){name}'}{scale} {shift.text})"
    if edge == "clamp":
        chosen = f"({moved} < 0 ? 0 : {moved} >= {extent} ? {last} : {moved})"
        return Coordinate(d.pick(f"min(max({moved}, 0), {last})", f"max(0, min({last}, {moved}))", chosen), last)
    if edge == "wrap":
        forms = [f"(({moved} + {extent} * {shift.below}) % {extent})", f"(({moved} % {extent} + {extent}) % {extent})"]
        forms += [f"({name} == 0 ? {last} : {name} - 1)", f"({name} == {last} ? 0 : {name} + 1)"]
        return Coordinate(d.pick(*forms, *forms[:2], f"({moved} & {last})"), last)
    if edge == "mirror":
        return Coordinate(f"max({last} - abs({last} - abs({moved})), 0)", last)
    if shift.above == "0" and not scale:
        return Coordinate(f"({name} {shift.text})", last, d.pick(f"{moved} >= 0", f"{name} >= 0 - (0 {shift.text})"))
    if shift.below == "0":
        return Coordinate(moved, last, d.pick(f"{moved} < {extent}", f"{moved} <= {last}"))
    both = f"{moved} >= 0 && {moved} < {extent}"
    return Coordinate(moved, last, d.pick(both, both, f"(unsigned){moved} < (unsigned){extent}"))


def _shared_element(d, scope, pool, stem, written):
    """An element that other threads may reach too, and the condition under which it exists."""
    extents = {axis.extent for axis in scope.axes}
    fitting = [array for array in pool if extents.issuperset(array.extents)]
    if len(pool) < _MOST_INPUTS - 2 * written and (
        not fitting or d.chance(0.6 if scope.looping and d.regular else 0.3)
    ):
        axes = [axis for axis in scope.axes if not d.oddly(0.5 if written else 0.15 if d.regular else 0.25)][-3:]
        if d.oddly(0.25):
            d.random.shuffle(axes)
        while len(axes) > 1 and d.most(" * ".join(axis.extent for axis in axes)) > 100_000:
            axes.pop(0)
        pool.append(_new_array(d, stem, [axis.extent for axis in axes], written=written, overlapping=True))
        fitting = pool[-1:]
    array, coordinates, free = d.pick(*(fitting or pool)), [], list(scope.axes)
    for extent in array.extents:
        if not free:
            coordinates.append(Coordinate("0", "0"))
            continue
        axis = d.pick(*([axis for axis in free if axis.extent == extent] or free))
        free.remove(axis)
        coordinates.append(_coordinate(d, scope, axis, array.edge))
    element = _element(d, array, coordinates)
    return f"real({element})" if array.narrow else element, " && ".join(
        each.guard for each in coordinates if each.guard
    )


def input_element(d, scope):
    return _shared_element(d, scope, d.inputs, "x", written=False)


def plain_input(d, length):
    """The name of an array for pointers to walk along."""
    name = d.pick("p1", "p2")
    d.declared[name] = "const real*"
    d.reach(name, length)
    return name


def summed_element(d, scope):
    return _shared_element(d, scope, d.sums, "total", written=True)


def whole_pair(element):
    """The struct that `element` is a member of, if any."""
    return element[:-2] if element and element.endswith((".u", ".v")) else None


def new_output(d, axes, stem="y"):
    return _new_array(d, stem, [axis.extent for axis in axes], written=True, overlapping=False)


def element_at(d, array, axes):
    return _element(d, array, [Coordinate(axis.name, f"({axis.extent} - 1)") for axis in axes])


def own_element(d, scope, *, existing=False):
    """An element that only this thread reaches. None if there is none to be had."""
    roles = tuple(axis.role or axis.name for axis in scope.owner)
    known = [key for key in d.outputs if key == roles[: len(key)]]
    crowded = sum(map(len, d.outputs.values())) >= _MOST_OUTPUTS
    large = d.most(" * ".join(axis.extent for axis in scope.owner) or "1") > 100_000
    wanted = d.chance(0.95 if d.regular else 0.45 if roles in known else 0.8) and not (crowded or existing)
    if scope.owner and not large and (wanted or not (known or existing)):
        order = list(range(len(roles)))
        if d.oddly(0.25):
            d.random.shuffle(order)
        array = new_output(d, [scope.owner[at] for at in order])
        d.outputs.setdefault(roles, []).append((array, order, d.oddly(0.08)))
        known = [roles]
    if not known:
        return None
    array, order, mirrored = d.pick(*d.outputs[max(known, key=len) if d.chance(0.7) else d.pick(*known)])
    coordinates = []
    for axis in (scope.owner[at] for at in order):
        text, last = axis.name, f"({axis.extent} - 1)"
        if axis.private and d.chance(0.2):
            text = d.pick(f"({text} > 0 ? {text} - 1 : 0)", f"({last} - {text})", f"({text} / 2)", "0")
            d.repeatable = False
        coordinates.append(Coordinate(f"({last} - {text})" if mirrored else text, last))
    return _element(d, array, coordinates)


def own_pointee(d, scope):
    """Now and then, an `own_element` that a `real*` can point to."""
    element = own_element(d, scope) if scope.memory and d.chance(0.3) else None
    if not element or "narrow" in d.declared[element.partition("[")[0]]:
        return None
    d.repeatable = False
    return element
