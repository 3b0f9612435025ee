"""The one JAX primitive, which is a call or any derivative of it. So each rule gives that primitive again."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax._src import dispatch
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, partial_eval
from jax.sharding import PartitionSpec

from retrograde.frameworks.derivatives import Batch, DerivativeTerm, Multilinear, Point
from retrograde.frameworks.execution import TICKET, VARIABLES, Execution, Form, is_inexact
from retrograde.frameworks.interface import Flat
from retrograde.frameworks.jax.callbacks import Callbacks, JaxArrays
from retrograde.frameworks.jax.tickets import waiting_for
from retrograde.runtime.arrays.views import dtype_name

_primitive = Primitive("retrograde")
_primitive.multiple_results = True


class StaticCall(NamedTuple):
    """All of a call but its arrays. It is hashable, so that JAX compiles it once."""

    execution: Execution
    layout: str
    integers: tuple[int, ...]
    floats: tuple[str, ...]  # in hexadecimal, which tells -0.0 from 0.0 and lets a NaN equal itself

    def at(self, term: DerivativeTerm, operands: Sequence[Any]) -> tuple[Form, Flat]:
        arrays = Multilinear.of(term, operands).arrays
        flat = Flat(self.layout, arrays, self.integers, [*map(float.fromhex, self.floats)])
        return self.execution.form(flat, [dtype_name(array.dtype) for array in arrays]), flat

    def needing(self, needed: Sequence[int]) -> StaticCall:
        return self._replace(layout=Flat(self.layout, (), (), ()).marked(needed=needed).layout)

    def __repr__(self) -> str:
        return self.execution.target.name


def _varying_axes(array: Any) -> frozenset[str]:
    kind = jax.typeof(array)
    return frozenset(kind.mat.varying if hasattr(kind, "mat") else kind.vma)


def bind(call: StaticCall, term: DerivativeTerm, *operands: Any) -> list[Any]:
    """Under `shard_map`, all the operands are first marked as differing between devices wherever one does.

    On an input that all devices share, this is what makes JAX sum its gradient over them.
    """
    axes = frozenset[str]().union(*map(_varying_axes, operands))
    lacking = [tuple(sorted(axes - _varying_axes(array))) for array in operands]
    alike = [jax.lax.pcast(a, names, to="varying") if names else a for a, names in zip(operands, lacking, strict=True)]
    return list(_primitive.bind(*alike, call=call, term=term))


def _derive(call: StaticCall, derivative: Multilinear) -> list[Any]:
    return bind(call, derivative.term, *derivative.operands)


def _describe(*operands: Any, call: StaticCall, term: DerivativeTerm) -> list[Any]:
    form, flat = call.at(term, operands)
    if term.open:
        return [flat.arrays[index].update(weak_type=False) for index in term.slots[term.open]]
    like = operands[0] if operands else jax.typeof(0.0)
    whole, shapes = like.sharding.update(spec=PartitionSpec()), form.shapes(flat)
    indices = term.slots[0] if term.slots else range(len(shapes))
    return [
        like.update(shape=tuple(shapes[at]), dtype=form.dtypes[at], weak_type=False, sharding=whole) for at in indices
    ]


def _lower(ctx: Any, *values: Any, call: StaticCall, term: DerivativeTerm) -> Any:
    def compute(*operands: Any) -> Sequence[Any]:
        (form, flat), callbacks = call.at(term, operands), Callbacks(ctx, call.execution)
        if term.slots:
            return Multilinear.of(term, operands).evaluate(form, flat, callbacks)
        return callbacks.launch(Point(form, flat, {}))

    return mlir.lower_fun(compute, multiple_results=True)(ctx, *values)


def _differentiate(
    primals: Sequence[Any], tangents: Sequence[Any], *, call: StaticCall, term: DerivativeTerm
) -> tuple[Any, Any]:
    moves = [t if type(t) is not ad.Zero and is_inexact(dtype_name(t.dtype)) else None for t in tangents]
    form = call.at(term, primals)[0]
    if term.slots:
        results, derivative = bind(call, term, *primals), Multilinear.of(term, primals)
        indices: Sequence[int] = range(len(results))
    else:
        # Only tangents that are being traced can be transposed later, and need the run.
        traced = {at for at, move in enumerate(moves) if isinstance(move, jax.core.Tracer)}
        keeps = form.keeps_run and bool(traced)
        results = bind(call.needing(sorted({*form.needed, *traced})) if keeps else call, term, *primals)
        derivative = Multilinear.value(form, primals, [results[at] for at in form.residuals.values()])
        if keeps and not isinstance(ticket := derivative.residuals[TICKET], jax.core.Tracer):
            waiting_for(call.execution).give_to(ticket)
        indices = form.float_results
    terms = [_derive(call, each) for each in derivative.along(moves)]
    found = dict(zip(indices, (sum(column[1:], column[0]) for column in zip(*terms, strict=True)), strict=False))
    return results, [
        found[at] if at in found else ad.Zero(jax.typeof(r).to_tangent_aval()) for at, r in enumerate(results)
    ]


def _transpose(cotangents: Sequence[Any], *operands: Any, call: StaticCall, term: DerivativeTerm) -> list[Any]:
    """A complex cotangent of JAX's is the conjugate of the gradient by the two parts."""
    pairs = zip(term.slots[term.open], cotangents, strict=True)
    given = {
        index: jax.numpy.conj(one) if jax.numpy.iscomplexobj(one) else one
        for index, one in pairs
        if type(one) is not ad.Zero
    }
    found: dict[int, Any] = {}
    wanted = [*map(ad.is_undefined_primal, operands)]
    for transposed, positions in Multilinear.of(term, operands).transposed(given, wanted):
        results = _derive(call, transposed)
        found |= {
            at: one.conj() if jax.numpy.iscomplexobj(one) else one for at, one in zip(positions, results, strict=True)
        }
    return [*map(found.get, range(len(operands)))]


def _map(
    operands: Sequence[Any], axes: Sequence[int | None], *, call: StaticCall, term: DerivativeTerm
) -> tuple[Any, Any]:
    operands = [
        one if axis is None else jax.numpy.moveaxis(one, axis, 0) for one, axis in zip(operands, axes, strict=True)
    ]
    axes = tuple(None if axis is None else 0 for axis in axes)
    kinds = [jax.typeof(one) for one in operands]
    items = [jax.ShapeDtypeStruct(kind.shape[axis == 0 :], kind.dtype) for kind, axis in zip(kinds, axes, strict=True)]
    form, flat = call.at(term, items)
    count = len(term.slots[term.open] if term.slots else form.dtypes)
    shared = None if term.slots or form.is_program else form.residuals.get(VARIABLES)  # every item reads the same
    result_axes = [None if at == shared else 0 for at in range(count)]

    def whole(*operands: Any) -> list[Any]:
        size = len(operands[axes.index(0)])
        if batch := Batch.of(form, flat, term, operands, axes, size, JaxArrays()):
            return batch.results(bind(call._replace(layout=batch.flat.layout), term, *batch.operands))[0]

        def one(mapped: Sequence[Any]) -> list[Any]:
            return bind(
                call, term, *(own if item is None else item for own, item in zip(operands, mapped, strict=True))
            )

        results = jax.lax.map(one, [None if axis is None else own for own, axis in zip(operands, axes, strict=True)])
        return [result.max(0, initial=0) if at == shared else result for at, result in enumerate(results)]

    shardings = [kind.sharding for kind, axis in zip(kinds, axes, strict=True) if axis == 0 and kind.sharding.spec[0]]
    if not shardings:
        return whole(*operands), result_axes
    mesh, names = shardings[0].mesh, shardings[0].spec[0]

    def shard(*operands: Any) -> list[Any]:
        return [jax.lax.pmax(one, names) if at == shared else one for at, one in enumerate(whole(*operands))]

    in_specs, out_specs = ([PartitionSpec(*[names][: axis == 0]) for axis in each] for each in (axes, result_axes))
    operands = [
        jax.sharding.reshard(one, jax.NamedSharding(mesh, spec)) for one, spec in zip(operands, in_specs, strict=True)
    ]
    free = set(mesh.axis_names) - set(mesh.manual_axes)
    mapped = jax.shard_map(shard, mesh=mesh, in_specs=tuple(in_specs), out_specs=out_specs, axis_names=free)
    return mapped(*operands), result_axes


def _prune(used: Sequence[bool], equation: Any) -> tuple[list[bool], Any]:
    """A run is not kept if its ticket is unused, as in the first forward pass under `jax.checkpoint`."""
    call, term = equation.params["call"], equation.params["term"]
    if not term.slots and not used[-1]:
        equation = equation.replace(params={"call": call.needing(()), "term": term})
    return [any(used)] * len(equation.invars), equation if any(used) else None


_primitive.def_impl(functools.partial(dispatch.apply_primitive, _primitive))
_primitive.def_abstract_eval(_describe)
dispatch.prim_requires_devices_during_lowering.add(_primitive)
mlir.register_lowering(_primitive, _lower)
ad.primitive_jvps[_primitive] = _differentiate
ad.primitive_transposes[_primitive] = _transpose
batching.primitive_batchers[_primitive] = _map
partial_eval.dce_rules[_primitive] = _prune
