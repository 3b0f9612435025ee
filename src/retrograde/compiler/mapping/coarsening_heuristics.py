"""When thread coarsening pays, by how much, and along what."""

from __future__ import annotations

from retrograde.compiler.analysis.affine import Polynomial
from retrograde.compiler.analysis.domain import Domain
from retrograde.compiler.analysis.flow import Places, accesses_by_buffer, cooperates, reachable
from retrograde.compiler.analysis.uniformity import BLOCK, Uniformity
from retrograde.compiler.context import Context
from retrograde.compiler.memory.widths import divisible
from retrograde.compiler.passes.unroll import is_costly
from retrograde.compiler.reductions.reduction import Reduction, atomic_reductions
from retrograde.ir.core import Const, Region, Tape, defined_in, free_in
from retrograde.ir.launch import AXES, Launch
from retrograde.ir.ops import WARP, Access, Accumulate, Alloc, Loop, Opaque
from retrograde.ir.types import F64
from retrograde.plan.schedule import Factors

PATCH = (8, 4)  # a warp's width and height
LEAST_FILLS = 2  # of the device, by a launch without loops; a smaller one takes less time than its host call
FEW, LONG = 16, 64  # iterations of a loop that hardly counts, and of one that is worth starting a thread for
_MOST_OPERATIONS = 1200  # of one thread
_LIGHT_THREADS, _HEAVY_THREADS = 8, 4  # that one stands for, by the work in its loops
_MOST_CARRIED = 4  # through a loop, by a thread that is to be one of eight
_CELLS = 4
_MOST_COSTLY = 6  # other functions in a thread, past which its cells would crowd the registers
_DEEPEST = 64  # threads along z
_SMALL_CELL, _FEW_REDUCTIONS = 300, 12  # operations, and reductions that a persistent thread holds throughout
_ONE = Polynomial.of(1)


def is_independent(launch: Launch) -> bool:
    """Whether its threads may be numbered anew, and are small enough to copy."""
    ops = launch.body.walk()
    sized = all(isinstance(extent, Const) for extent in launch.block) and len(ops) <= _MOST_OPERATIONS
    private = any(isinstance(op, Alloc | Opaque) for op in ops)
    return sized and not (private or launch.shared or cooperates(launch.threads))


def is_large(launch: Launch, context: Context) -> bool:
    return context.fills_device(launch, LEAST_FILLS)


def block_sizes(launch: Launch) -> list[int]:
    return [int(extent.value) for extent in launch.block if isinstance(extent, Const)]


def busiest_loops(launch: Launch, context: Context) -> list[Loop]:
    """The innermost of those that are not known to be short, if there are any."""
    loops = launch.body.find(Loop)
    if len(loops) > 1:
        loops = [loop for loop in loops if not context.is_few(loop.count, FEW)] or loops
    return [loop for loop in loops if set(loops).isdisjoint(loop.body.walk())]


def common_reductions(launch: Launch, loops: list[Loop], context: Context) -> list[Reduction]:
    """Those whose addresses move with the iterations, if a whole block shares the address of each."""
    if not context.allows("coarsen") or not context.allows("cross lanes") or not is_independent(launch):
        return []
    inside, varying = set(Region(ops=loops).walk()), defined_in(loops)
    found = [each for op, each in atomic_reductions(launch).items() if op in inside and each.op.index in varying]
    width, height, depth = block_sizes(launch)
    return found if width * height * depth % WARP == 0 and all(each.group >= BLOCK for each in found) else []


def reads_in_common(launch: Launch, loops: list[Loop]) -> bool:
    """Whether, tapes apart, a whole block shares every address in `loops`."""
    uniformity, accesses = Uniformity(launch.blocks), Region(ops=loops).find(Access)
    return all(isinstance(op.buffer, Tape) or uniformity.of(op.index) >= BLOCK for op in accesses)


def propose_for_loops(launch: Launch, context: Context) -> Factors | bool:
    """Threads that add to the same addresses in each iteration send far fewer terms across the warp as one."""
    loops = busiest_loops(launch, context)
    reductions = common_reductions(launch, loops, context)
    if not reductions or not context.fills_device(launch):
        return False
    width, height, depth = block_sizes(launch)
    most = _LIGHT_THREADS if all(map(_is_light, loops)) else _HEAVY_THREADS
    count = next(count for count in (8, 4, 2, 1) if count <= most and width * height * depth % (count * WARP) == 0)
    # Too few warps in a block: others can help, if they go through the same list.
    if count < most and all(each.ignores(launch.block_index[0]) for each in reductions):
        return {"count": most, "along": "blocks"}
    # Patches of an image agree on a branch more often than rows do.
    patches = width == 2 * PATCH[0] and height % max(count // 2 * PATCH[1], 1) == 0 and reads_in_common(launch, loops)
    return count > 1 and {"count": count, "along": "patches" if patches else "warps"}


def _is_light(loop: Loop) -> bool:
    straight = not any(op.regions for op in loop.body.ops)
    return straight and bool(loop.body.find(Accumulate)) and len(loop.carried()) <= _MOST_CARRIED


def propose_for_cells(launch: Launch, code: Region, context: Context) -> Factors | bool:
    """Along x if a thread's cells then lie in whole vectors. Otherwise along y, which keeps a warp's accesses dense."""
    count = _CELLS if sum(map(is_costly, code.walk())) <= _MOST_COSTLY else _CELLS // 2
    domain, places, (x, y, _) = Domain(launch, context.oracle), Places(code), launch.thread_index
    plane = {x, y, *launch.block_index[:2]}
    rows: list[Polynomial] = []  # where each access that moves along x starts
    for op in code.find(Access):
        index = domain.polynomials.of(op.index)
        moving = index.where(lambda atoms: bool(plane & reachable(atoms, lambda v: free_in([v.op]) if v.op else ())))
        terms = domain.over_coordinates(moving)
        if terms is None or any(outer.operands[0] not in domain.uniform for outer, _ in places.around[op]):
            return False
        if (moving and isinstance(op, Accumulate) and op.how == "atomic") or terms.get(x, _ONE) != _ONE:
            return False
        if x in terms:
            rows.append(index.where(lambda atoms: x not in atoms and launch.block_index[0] not in atoms))
    width, height, _ = block_sizes(launch)
    if code.ops and not rows:
        return False
    wide = context.allows("vectorise") and context.request.aligned
    if width % count == 0 and (not code.ops or (wide and all(divisible(row, count, context) for row in rows))):
        return {"count": count, "along": "x", "wider": AXES[_axis_to_widen(domain, code, count, context)]}
    if not code.ops or y not in domain.coordinates:
        return False
    return {"count": count, "along": "blocks" if height == 1 else "y", "wider": "y"}


def _axis_to_widen(domain: Domain, code: Region, count: int, context: Context) -> int:
    """A warp that stays narrow seldom holds an edge, and a block that is deep finds its neighbours in its cache."""
    launch = domain.launch
    (width, _, depth), (_, y, z) = block_sizes(launch), launch.thread_index
    if y not in domain.coordinates or width < WARP or context.is_few(launch.grid[1], 2 * count - 1):
        return 0
    if z in domain.coordinates and depth * count <= _DEEPEST:
        for loads in accesses_by_buffer(code).values():
            indices = [domain.polynomials.of(op.index) for op in loads]
            plane = (domain.over_coordinates(indices[0]) or {}).get(z)
            if plane and any(index + plane in indices for index in indices):
                return 2
    return 1


def resident_threads(code: Region) -> int:
    """How many a processor can hold without spilling. Left alone, the C++ compiler spends registers on the edges."""
    atomics, ops = [op for op in code.find(Accumulate) if op.how == "atomic"], code.walk()
    costly, double = sum(map(is_costly, ops)), any(value.type is F64 for op in ops for value in op.results)
    if double or costly > _MOST_COSTLY or len(atomics) > _FEW_REDUCTIONS or len(ops) > _SMALL_CELL:
        return 0
    return 1024 if costly or len(atomics) > 1 or len(ops) > _SMALL_CELL // 4 else 1280


def is_all_pairs(launch: Launch, context: Context) -> bool:
    """Whether many threads go through one long list. Coarsened, they compute each pair once; with a gather, twice."""
    loops = busiest_loops(launch, context)
    if context.request.deterministic or not all(
        loop.count in context.oracle.uniform and loop.body.find(Accumulate) for loop in loops
    ):
        return False
    alike = bool(common_reductions(launch, loops, context)) and reads_in_common(launch, loops)
    return alike and context.fills_device(launch, LONG, context.on_host(loops[0].count))
