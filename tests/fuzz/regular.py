"""Kernels as the optimiser likes them: stencils, convolutions, all pairs, and loops over channels."""

from fuzz.addresses import element_at, input_element, new_output, own_element, table_entry
from fuzz.draft import Axis
from fuzz.expressions import OF_THE_LAUNCH, condition, load, mixed_comparison, real
from fuzz.marks import optional, value
from fuzz.statements import MOST_WORK, add_atomically, declare_singular, unroll_hint, window


def regular_work(d, scope):
    lines = []
    for _ in range(d.pick(0, 1, 1, 2)):
        name = d.name("v")
        lines.append(optional(f"real {name} = {real(d, scope, d.pick(0, 0, 1))};"))
        scope = scope.plus(constants=name)
    if d.chance(0.2):
        text, scope = declare_singular(d, scope)
        lines.append(optional(text))
    sums = [d.name("v") for _ in range(d.pick(1, 1, 1, 2))]
    lines += [f"real {name} = {d.pick('0', '0', real(d, scope, 0))};" for name in sums]
    for _ in range(d.weighted({1: 6, 2: 1})):
        loops = 0 if d.family == "cells" else d.weighted({0: 1.5, 1: 6, 2: 2})
        special = d.weighted({None: 8, _channels: 1.5, _table: scope.work * 256 <= MOST_WORK}) if loops else None
        lines.append(optional(special(d, scope, sums) if special else _nest(d, scope, sums, loops)))
    if d.rearranged and scope.work * 40 <= MOST_WORK:
        lines.insert(len(lines) - d.pick(0, 1), optional(d.pick(_two_sweeps, _two_sweeps, _triple)(d, scope, sums)))
    for name in sums:
        other = real(d, scope, 0)
        result = d.weighted({name: 6, f"{name} * {other}": 2, f"{other} - {name}": 2, f"sin({name}) * {other}": 1})
        lines.append(optional(_deliver(d, scope, result)))
    return "\n".join(lines)


def _deliver(d, scope, result):
    if d.oddly(0.1) or not (target := own_element(d, scope)):
        return add_atomically(d, scope, result)[0]
    operator = d.weighted({"=": 6, "+=": 1})
    d.repeatable &= operator == "="
    if d.chance(0.08):  # an update in place, which this launch may never make
        d.repeatable = False
        update = f"if ({d.pick(d.pick(*OF_THE_LAUNCH), condition(d, scope.but(owner=())))}) {target} = {result};"
        return f"{update}\n{_deliver(d, scope, f'sin(real({target}))')}"
    return f"{target} {operator} {result};"


def _nest(d, scope, sums, loops):
    if not loops or scope.work * 4 > MOST_WORK:
        return "\n".join(optional(_term(d, scope, sums)) for _ in range(d.pick(1, 1, 2, 3 if not scope.looping else 1)))
    if d.chance(0.4):
        header, inner, tap = window(d, scope)
        inner = inner.plus(constants=load(d, scope.but(axes=(tap,), shifts=())))
    else:
        header, inner = _sweep(d, scope)
    return f"{unroll_hint(d)}for ({header}) {{\n{_nest(d, inner, sums, loops - 1)}\n}}"


def _sweep(d, scope):
    room = MOST_WORK // scope.work
    options = [(2, 3, 4), (3, 4, 5, 8, 9), (16, 31, 32, 40), (256, 257, 300, 321)]
    extent = d.size(*d.pick(*[each for each in options if max(each) <= max(room, 4)][-3:]), literal=0.15)
    if d.chance(0.4) and d.most(other := d.pick(*scope.axes).extent) <= room:
        extent = other
    name, low = d.name("k"), d.weighted({0: 8, 1: 1})
    axis = Axis(name, extent, low, role=f"sweep to {extent}")
    headers = {
        f"{d.pick('int', d.index_type)} {name} = {low}; {name} < {extent}; {name}++": 12,
        f"int {name} = {extent} - 1; {name} >= {low}; {name}--": 1,
        f"int {name} = {low}; {name} < {extent}; {name} += 2": 1,
    }
    return d.weighted(headers), scope.repeated(d.most(extent)).plus(axes=axis).plus(owner=axis)


def _channels(d, scope, sums):
    """Each thread walks along rows of an image, which the data may choose."""
    name, extent, lines = d.name("k"), d.size(3, 4, 7, 8, 16, 33), []
    image, axis, terms = d.parameter("image", "const real*"), Axis(name, extent), []
    for _ in range(d.pick(1, 2, 3)):
        own = d.pick(*scope.axes)
        d.reach(image, f"({own.extent} + 7) * {extent}")
        row = d.pick(own.name, f"({own.name} + 1)", table_entry(d, scope), table_entry(d, scope))
        element = f"{image}[{row} * {extent} + {name}]"
        terms.append(value(f"{d.pick(element, element, f'sin({element})')} * {d.pick(*scope.constants)}"))
    if d.chance(0.7):
        axes = (*scope.owner, axis)
        lines.append(f"{element_at(d, new_output(d, axes), axes)} = {' + '.join(terms)};")
    if not lines or d.chance(0.3):
        lines.append(f"{d.pick(*sums)} += {d.pick(*terms)};")
    loop = "\n".join([f"for (int {name} = 0; {name} < {extent}; {name}++) {{", *map(optional, lines), "}"])
    return f"if ({condition(d, scope.but(owner=()))}) {loop}" if d.chance(0.3) else loop


def _two_sweeps(d, scope, sums):
    """A second loop takes up what the first stored or summed, in the same iteration or in another."""
    extent, first, second = d.size(2, 4, 8, 12, 33), d.name("k"), d.name("k")
    axes = [(*scope.owner, Axis(name, extent)) for name in (first, second)]
    values = [load(d, scope.but(axes=(scope.axes[-1], each[-1]), owner=())) for each in axes]
    output, total = new_output(d, axes[0]), d.pick(*sums)
    stored, own = (element_at(d, output, each) for each in axes)
    other = own.replace(second, d.pick(f"({extent} - 1 - {second})", f"({second} / 2)", "0"))
    opening = {f"{stored} = {values[0]};": 3, f"{stored} = 0;": 1, f"{total} += {values[0]};": 3}
    closing = {
        f"{own} = real({own}) * {values[1]};": 3,
        f"{own} = real({other}) + {values[1]};": 1.5,
        f"{own} = sin({total} * {values[1]});": 1,
        f"{d.pick(*sums)} += sin({values[1]});": 3,
    }
    d.repeatable = False
    between = d.pick("", "", f"{total} *= {d.pick(*scope.constants)};")
    loops = [f"for (int {name} = 0; {name} < {extent}; {name}++) " for name in (first, second)]
    return "\n".join([loops[0] + d.weighted(opening), between, loops[1] + d.weighted(closing)])


def _triple(d, scope, sums):
    """The three coordinates of a point that the data choose."""
    points, row = d.parameter("points", "const real*"), table_entry(d, scope)
    d.reach(points, "21")
    x, y, z = (f"{points}[3 * {row} + {at}]" for at in range(3))
    return f"{d.pick(*sums)} += {x} * {y} - sin({z} * {d.pick(*scope.constants)});"


def _table(d, scope, sums):
    """All threads go through one table of weights, so that each weight's owner loops over the threads."""
    rows, columns = (d.size(extent, literal=0.6) for extent in d.pick((16, 16), (8, 32), (32, 8), (1, 256), (64, 4)))
    row, column, weights = Axis(d.name("k"), rows), Axis(d.name("k"), columns), d.parameter("weights", "const real*")
    pitch = d.pick(columns, f"({columns} + 3)")
    d.reach(weights, f"{rows} * {pitch}")
    inner = scope.repeated(256).but(axes=(*scope.axes, d.pick(row, column)), owner=())
    term = f"{d.pick(*sums)} += {weights}[{row.name} * {pitch} + {column.name}] * {real(d, inner, d.pick(0, 1))};"
    loops = "".join(f"for (int {each.name} = 0; {each.name} < {each.extent}; {each.name}++) " for each in (row, column))
    return f"{loops}{{\n{term}\n}}"


def _term(d, scope, sums):
    element, guard = input_element(d, scope)
    other = d.pick(*scope.constants, real(d, scope.but(owner=()), d.pick(0, 0, 1)))
    term = value(d.pick(element, f"{element} * {other}", f"{element} * {other}", f"sin({element} - {other})"))
    text = _deliver(d, scope, term) if d.oddly(0.15) else f"{d.pick(*sums)} {d.pick('+=', '+=', '-=')} {term};"
    if d.oddly(0.2):
        text = f"if ({condition(d, scope.but(owner=()))}) {{\n{text}\n}}"
    elif d.chance(0.1):
        text = f"if ({mixed_comparison(d, scope)}) {{\n{text}\n}}"
    return f"if ({guard}) {{\n{text}\n}}" if guard else text
