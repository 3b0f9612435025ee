"""Statements of one thread. Each writer gives its text and the scope that follows it."""

from fuzz.addresses import (
    element_at,
    input_element,
    new_output,
    own_element,
    own_pointee,
    plain_input,
    summed_element,
    whole_pair,
)
from fuzz.custom import call_by_value, call_to_read, call_to_write
from fuzz.draft import STEP, Axis, Scope, Shift
from fuzz.expressions import condition, integer, literal, local, real
from fuzz.marks import optional

MOST_WORK = 120_000


def sequence(d, scope, count, weights=None):
    lines = []
    for _ in range(count):
        d.fuel -= 1
        text, scope = d.weighted((weights or thread_weights)(d, scope))(d, scope)
        lines.append(optional(text))
    return "\n".join(lines), scope


def block(d, scope, weights=None):
    return f"{{\n{sequence(d, scope, d.pick(1, 2, 2, 3) if d.fuel > 0 else 1, weights)[0]}\n}}"


def thread_weights(d, scope):
    nests = d.fuel > 0 and scope.depth < 4
    loops = nests and scope.work * 6 <= MOST_WORK
    wild, memory = d.wild, scope.memory
    return {
        assign: 4,
        declare: 1,
        declare_singular: 0.4,
        index_array: 0.5 * wild,
        store: 1.5 * memory,
        add_atomically: 0.4 * memory,
        store_alike: 0.15 * memory,
        branch: nests * (0.5 + 2 * wild),
        axis_loop: loops * memory * 1.5,
        window_loop: loops * memory * 0.7,
        free_loop: loops * 3 * wild,
        walk_pointer: loops * memory * 0.5 * wild,
        switch: nests * 0.7 * wild,
        jump: bool(scope.jumps) * (0.1 + 2 * wild),
        count: wild,
        local_array: wild,
        pair: 0.7 * wild,
        select_pointer: 0.7 * wild,
        call: nests * wild,
        call_by_value: d.custom,
        call_to_read: d.custom * memory,
        call_to_write: d.custom,
    }


def update(d, scope, target):
    """In a loop, values must neither blow up nor forget their past."""
    if not scope.looping:
        return f"{target} {d.pick('=', '+=', '+=', '-=', '*=')} {real(d, scope)};"
    match d.weighted({"sum": 5, "decay": 2, "product": 1, "replace": 3 * d.wild, "most": 0.4}):
        case "sum":
            fresh = scope.but(variables=(), rows=(), pairs=(), owner=()) if scope.memory else None
            return f"{target} {d.pick('+=', '+=', '-=')} {real(d, fresh) if fresh else f'sin({real(d, scope)})'};"
        case "decay":
            return f"{target} = 0.984375f * real({target}) + 0.03125f * sin({real(d, scope)});"
        case "product":
            return f"{target} *= 1 - 0.015625f * sin({real(d, scope, 1)});"
        case "most":
            return f"{target} = fmax(real({target}), {real(d, scope, 0)});"
    return f"{target} = 0.75f * sin({real(d, scope)});"


def assign(d, scope):
    return update(d, scope, local(d, scope)), scope


def declare(d, scope):
    name = d.name("v")
    element, guard = input_element(d, scope) if scope.memory and d.chance(0.4) else ("", "")
    if whole_pair(element) and not guard:
        return f"Pair {name} = {whole_pair(element)};", scope.plus(pairs=name)
    if guard:
        return f"real {name} = 0;\nif ({guard}) {name} = {element};", scope.plus(variables=name)
    kind = "constants" if not scope.looping and d.chance(0.4) else "variables"
    return f"real {name} = {real(d, scope)};", scope.plus(**{kind: name})


def declare_singular(d, scope):
    """A value that may be NaN or infinite, and is used only where it is not."""
    operand, name = d.name("v"), d.name("v")
    formula = d.pick("sqrt({0})", "log({0})", "(1 / fmax({0}, real(0)))", "rsqrt({0})", "pow({0}, real(1.5f))")
    text = f"real {operand} = sin({real(d, scope, 1)});\n"
    text += f"real {name} = {formula.format(operand)}{d.pick('', f' * sin({real(d, scope, 0)})')};"
    return text, scope.plus(constants=f"({operand} > 0.25f ? {name} : real(0.5f))")


def store(d, scope):
    target = own_element(d, scope)
    if target is None:
        return add_atomically(d, scope)
    if whole_pair(target) and d.chance(0.6):
        return f"{whole_pair(target)} = Pair{{{real(d, scope, 1)}, {real(d, scope, 1)}}};", scope
    if d.chance(0.3):
        d.repeatable = False
        return update(d, scope, target), scope
    return f"{target} = {real(d, scope)};", scope


def add_atomically(d, scope, value=None):
    target, guard = summed_element(d, scope)
    return f"{f'if ({guard}) ' * bool(guard)}atomicAdd(&{target}, {value or real(d, scope)});", scope


def store_alike(d, scope):
    """Many threads store one value to one place."""
    axes = tuple(axis for axis in scope.axes if d.chance(0.4))[:1]
    value = real(d, Scope(constants=("s",), integers=("2",), axes=axes))
    return f"{element_at(d, new_output(d, axes, 'same'), axes)} = {value};", scope


def branch(d, scope):
    text = f"if ({condition(d, scope)}) {block(d, scope.divergent())}"
    return text + (optional(f" else {block(d, scope.divergent())}") if d.chance(0.4) else ""), scope


def switch(d, scope):
    inner, arms = scope.divergent().plus(jumps="break"), []
    for label in d.random.sample(["case 0", "case 1", "case 2", "case 4", "default"], d.pick(2, 3, 4)):
        arms.append(optional(f"{label}: {block(d, inner)}{optional(' break;') * d.chance(0.7)}"))
    return "\n".join([f"switch ({integer(d, scope)} % 5) {{", *arms, "}"]), scope


def jump(d, scope):
    return f"if ({condition(d, scope)}) {d.pick(*scope.jumps)};", scope


def count(d, scope):
    if scope.counters and d.chance(0.7):
        name = d.pick(*scope.counters)
        return d.pick(f"{name}++;", f"{name} = ({name} + {integer(d, scope)}) % 7;"), scope
    name = d.name("c")
    return f"int {name} = {integer(d, scope)} % 4;", scope.plus(counters=name)


def _in_loop(scope, passes):
    return scope.divergent().repeated(passes).plus(jumps="break").plus(jumps="continue")


def loop_extent(d, scope):
    """One that is in use already, as in all pairs and in passes over a row, or a new one."""
    room = MOST_WORK // scope.work
    known = [each for each in (*d.loop_extents, *(axis.extent for axis in scope.axes)) if d.most(each) <= room]
    if known and d.chance(0.55):
        return d.pick(*known)
    options = [
        (1, 2, 3, 4),
        (3, 5, 6),
        (0, 1, 4, 7, 9),
        (8, 16, 33, 40),
        (63, 64, 65, 100),
        (7, 256, 300),
        (9, 1100, 8300),
    ]
    d.loop_extents.append(d.size(*d.pick(*(each for each in options if max(each) <= max(room, 4))), literal=0.3))
    return d.loop_extents[-1]


def unroll_hint(d):
    return d.weighted({"": 12, "\n#pragma unroll\n": 1, "\n#pragma unroll 1\n": 0.5, "\n#pragma unroll 4\n": 0.5})


def axis_loop(d, scope):
    name, extent, type = d.name("k"), loop_extent(d, scope), d.pick("int", d.index_type)
    low = d.weighted({0: 8, 1: 1})
    headers = {
        f"{type} {name} = {low}; {name} < {extent}; {name}++": 10,
        f"int {name} = {extent} - 1; {name} >= {low}; --{name}": 1.5,
        f"{type} {name} = {extent}; {name}-- > {low};": 0.5,
        f"{type} {name} = {low}; {name} < {extent}; {name} += {d.pick(2, 3, STEP)}": 1.5,
        f"{type} {name} = {low}; {name} != max({extent}, {low}); ++{name}": 0.7,
        f"int {name} = max({extent}, {low}) - 1; {name} != {low - 1}; {name}--": 0.3,
        f"int {name} = {low}; {name} <= min({extent} - 1, {integer(d, scope)}); {name}++": 1,
        f"int {name} = {low} + {integer(d, scope)}; {name} < {extent}; {name}++": 0.7,
    }
    axis = Axis(name, extent, low, private=True, role=f"loop to {extent}")
    inner = _in_loop(scope, max(d.most(extent), 1)).plus(axes=axis)
    inner = inner.plus(owner=axis) if scope.owner else inner
    return f"{unroll_hint(d)}for ({d.weighted(headers)}) {block(d, inner)}", scope


def window(d, scope):
    """A convolution's loop over its taps: its header, the scope within it, and the tap's index."""
    name, radius = d.name("k"), d.size(0, 1, 2, 2, 3, literal=0.3)
    if d.chance(0.5):
        header, shift = f"int {name} = -{radius}; {name} <= {radius}", Shift(f"+ {name}", radius, radius)
        tap = Axis(f"({name} + {radius})", f"(2 * {radius} + 1)")
    else:
        header, tap = f"int {name} = 0; {name} <= {radius}", Axis(name, f"({radius} + 1)")
        shift = d.pick(
            Shift(f"+ {name}", "0", radius),
            Shift(f"- {name}", radius, "0"),
            Shift(f"+ {STEP} * {name}", "0", f"{STEP} * {radius}"),
            Shift(f"+ 2 * {name} - 1", "1", f"2 * {radius}"),
        )
    return f"{header}; {name}++", _in_loop(scope, 5).plus(shifts=shift), tap


def window_loop(d, scope):
    header, inner, tap = window(d, scope)
    weight = real(d, Scope(constants=("s",), integers=("2",), axes=(tap,)), 0)
    element, guard = input_element(d, inner)
    term = f"{local(d, scope)} += {weight} * {d.pick(element, f'sin({element})')};"
    if guard:
        term = d.pick(f"if ({guard}) {term}", f"if (!({guard})) continue;\n{term}")
    rest = window_loop(d, inner)[0] if inner.work * 5 <= MOST_WORK and len(inner.shifts) < 2 and d.chance(0.3) else ""
    more = sequence(d, inner, int(d.chance(0.3)))[0]
    return f"for ({header}) {{\n{optional(rest or term)}\n{more}\n}}", scope


def _nearly_endless(d, scope, name, body):
    """Its limit may stand for none, so that only a `break` ends it."""
    limit, step = d.size(3, 2**31 - 1, 2**31 - 1, literal=0.3 if scope.memory else 1), d.name("e")
    header = d.pick(
        f"int {step} = {d.pick(-2, 0, 1)}; {step} {d.pick('<', '<=', '!=')} {limit}; {step}++",
        f"{d.pick('unsigned', 'size_t')} {step} = 0; {step} {d.pick('<', '<=')} 2u * {limit} + 1; {step}++",
        f"int {step} = 2; {step} {d.pick('>', '>=')} -{limit} - 1; {step} -= {d.pick(1, 2)}",
        f"int {step} = {limit}; {step} >= 0; {step}--",
    )
    return f"int {name} = 0;\nfor ({header}) {{\nif (++{name} > {d.pick(2, 5)}) break;\n{body}\n}}"


def free_loop(d, scope):
    """A loop whose length the data decide."""
    name, most = d.name("j"), d.pick("3", "5", f"{integer(d, scope)} % 6")
    inner = _in_loop(scope, 4).plus(integers=name)
    test, body = condition(d, inner), block(d, inner)
    if d.chance(0.2):
        return _nearly_endless(d, scope, name, body), scope
    return d.pick(
        f"for (int {name} = 0; {name} < 5 && {test}; {name}++) {body}",
        f"for (int {name} = 0, end = {most}; {name} < end; {name}++) {body}",
        f"for (int {name} = {most}, by = {integer(d, scope)} % 2 * 2 - 1; (unsigned){name} < 6u; {name} += by) {body}",
        f"for (int {name} = 9; {name} > 0; {name} >>= 1) {body}",
        f"int {name} = 0;\nwhile ({name}++ < {most}) {body}",
        f"int {name} = 0;\ndo {body} while (++{name} < {most} && {test});",
        f"int {name} = 0;\nwhile (true) {{\nif (++{name} > 4) break;\n{body}\nif ({test}) break;\n}}",
    ), scope


def walk_pointer(d, scope):
    name, axis, step = d.name("q"), d.pick(*scope.axes), d.pick(1, 2, 3)
    first, second = (plain_input(d, f"{axis.extent} + 12") for _ in range(2))
    start = d.pick(first, f"({condition(d, scope)} ? {first} : {second})")
    body = block(d, _in_loop(scope, 4).plus(constants=f"(*{name})").plus(constants=f"{name}[1]"))
    length, relation = d.pick((4, "<"), (7, "<"), (6, "!="))
    header = (
        f"const real *{name} = {start} + {axis.name}, *end = {name} + {length}; {name} {relation} end; {name} += {step}"
    )
    return f"for ({header}) {body}", scope


def select_pointer(d, scope):
    name, first = d.name("q"), local(d, scope)
    second = own_pointee(d, scope) or local(d, scope)
    return f"real* {name} = {condition(d, scope)} ? &{first} : &{second};", scope.plus(variables=f"(*{name})")


def local_array(d, scope):
    name, length = d.name("row"), d.pick(2, 3, 4, 9)
    if length <= 4 and d.chance(0.5):
        text = f"real {name}[{length}] = {{{', '.join(real(d, scope, 1) for _ in range(d.pick(1, length)))}}};"
    else:
        value = real(d, scope.plus(integers="e"), 1)
        text = f"real {name}[{length}];\nfor (int e = 0; e < {length}; e++) {name}[e] = {value};"
    return text, scope.plus(rows=(name, length))


def index_array(d, scope):
    name = d.name("row")
    text = f"int {name}[3] = {{1, {integer(d, scope)} % 5, 2}};"
    return text, scope.plus(counters=f"{name}[{integer(d, scope.but(counters=(), variables=()))} % 3]")


def pair(d, scope):
    if scope.pairs and d.chance(0.6):
        target, first, second = (d.pick(*scope.pairs) for _ in range(3))
        value = d.pick(f"{first}.turned({real(d, scope, 1)})", f"{condition(d, scope)} ? {first} : {second}")
        return f"{target} = {value};", scope
    name = d.name("pair")
    return f"Pair {name} = {{{real(d, scope, 1)}, {real(d, scope, 1)}}};", scope.plus(pairs=name)


def call(d, scope):
    """Its references may well be to one variable."""
    name, result = d.name("helper"), d.name("v")
    inner = Scope(("a", "(*b)", "c"), integers=("m",), memory=False, looping=scope.looping, work=scope.work)
    inner = inner.but(jumps=(f"return a * {literal(d)}",), depth=scope.depth + 1)
    body, inner = sequence(d, inner, d.pick(1, 2, 3))
    header = f"__device__ real {name}(real& a, real* b, real c, int m)"
    d.helpers.append(optional(f"{header} {{\n{body}\nreturn sin({real(d, inner)});\n}}"))
    second = own_pointee(d, scope) or local(d, scope)
    arguments = f"{local(d, scope)}, &{second}, {real(d, scope, 1)}, {integer(d, scope)}"
    return f"real {result} = {name}({arguments});", scope.plus(variables=result)
