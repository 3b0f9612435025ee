"""Kernels in which all the threads of a block go through one list, as in all pairs and in splatting."""

from fuzz.addresses import table_entry
from fuzz.draft import Axis
from fuzz.expressions import condition, load, real
from fuzz.marks import optional
from fuzz.statements import MOST_WORK, assign, branch, declare, declare_singular, jump, sequence, thread_weights


def _weights(d, scope):
    usual = {assign: 5, declare: 1, branch: scope.depth < 3, jump: 1.5 * bool(scope.jumps)}
    return {writer: usual.get(writer, 0.15 * weight) for writer, weight in thread_weights(d, scope).items()}


def _header(d, scope):
    """Gives the loop's axis too."""
    name, room = d.name("k"), MOST_WORK // scope.work
    extent = d.size(*d.pick((0, 1, 5, 9), *[each for each in [(7, 32, 45), (64, 70, 130, 300)] if max(each) <= room]))
    if len(scope.axes) == 1 and d.most(scope.axes[0].extent) <= room and d.chance(0.5):
        extent = scope.axes[0].extent
    of_block = table_entry(d, scope.but(axes=(Axis("blockIdx.x % 5", "5"),)))
    first = d.weighted({"0": 4, of_block: 1})
    end = d.weighted({extent: 6, f"{extent} - {of_block}": 1, f"{extent} - {table_entry(d, scope)}": 0.7})
    return f"for (int {name} = {first}; {name} < {end}; {name}++) {{", Axis(name, extent)


def walk_list(d, scope):
    header, axis = _header(d, scope)
    own, mine = tuple(f"(int){each.name}" for each in scope.axes), d.name("v")
    lines = [f"real {mine} = {load(d, scope)};", header]
    inner = scope.divergent().repeated(max(d.most(axis.extent), 1)).plus(constants=mine)
    inner = inner.but(axes=(axis,), owner=(), integers=own, jumps=("break", "continue"))
    if d.chance(0.25):  # the list holds indices
        item = d.name("item")
        lines.append(f"int {item} = ({axis.name} + {table_entry(d, inner)}) % {axis.extent};")
        inner = inner.but(axes=(Axis(item, axis.extent),))
    weight, total = d.name("v"), scope.variables[0]
    lines.append(f"real {weight} = sin({load(d, inner)} - {mine}) * {real(d, inner.but(variables=()), 0)};")
    inner = inner.plus(constants=weight)
    if d.chance(0.3):
        text, inner = declare_singular(d, inner.but(variables=()))
        inner = inner.but(variables=scope.variables)
        lines.append(optional(f"{text}\n{total} += {inner.constants[-1]};"))
    lines.append(optional(f"if ({condition(d, inner)}) continue;") * d.chance(0.3))
    if len(scope.variables) > 1 and d.chance(0.6):
        through = scope.variables[1]
        lines.append(optional(f"{total} += {weight} * {through} * {load(d, inner)};"))
        lines.append(optional(f"{through} *= 1 - 0.125f * sin({weight}) * sin({weight});"))
        lines.append(optional(f"if (fabs({through}) < {d.pick('0.05f', '0.3f')}) break;") * d.chance(0.6))
    else:
        lines.append(optional(f"{total} += {weight};"))
    lines.append(sequence(d, inner, d.pick(0, 0, 1, 2), _weights)[0])
    return "\n".join([*lines, "}"]), scope


def list_weights(d, scope):
    return {walk_list: 1} if d.counts["k"] == 0 else {walk_list: 1, assign: 2}
