"""Lets XLA split a batched call over the devices that hold its batch. It would gather a plain callback's arrays."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import NamedSharding, PartitionSpec


def is_partitioned(ctx: Any) -> bool:
    """Whether this lowering is for several devices, among which XLA has yet to divide the work."""
    return bool(getattr(ctx.module_context.axis_context, "num_devices", 1) > 1)


def call_on_each_shard(
    ctx: Any,
    callback: Callable[..., None],
    inputs: Sequence[Any],
    results: Sequence[Any],
    batched: Sequence[bool],
    sums_shared: bool,
) -> list[Any]:
    """`callback` takes XLA's context and each buffer. `batched` says which inputs, and then results, have the batch.

    The other results are summed over the shards, or else are the same in each.
    """

    # A shard's code is lowered as a module of its own, whose callbacks are lost. So it calls one of the outer module's.
    def fill(*arguments: Any) -> tuple[()]:
        callback(*arguments)
        return ()

    module = ctx.module_context
    module.add_host_callback(fill)
    index = numpy.uint64(len(module.host_callbacks) - 1)
    target = f"xla_buffer_python_{'cpu' if module.platforms[0] == 'cpu' else 'gpu'}_callback"
    has_batch = list(zip(results, batched[len(inputs) :], strict=True))

    def call(*shards: Any) -> list[Any]:
        size = len(shards[batched.index(True)])
        kinds = [jax.ShapeDtypeStruct((size, *r.shape[1:]) if has else r.shape, r.dtype) for r, has in has_batch]
        return list(jax.ffi.ffi_call(target, kinds)(*shards, index=index))

    def partition(mesh: Any, given: Sequence[Any], made: Sequence[Any]) -> tuple[Any, ...]:
        arrays = zip((*given, *made), batched, strict=True)
        specs = [getattr(array.sharding, "spec", ()) for array, has in arrays if has]
        axes = next((spec[0] for spec in specs if spec and spec[0]), None)
        if mesh.empty:  # the shardings that it was given have no names, so it works on the whole
            devices = numpy.array(module.axis_context.device_assignment)
            mesh = jax.sharding.Mesh(devices, ["devices"])
        shardings = [NamedSharding(mesh, PartitionSpec(axes) if has else PartitionSpec()) for has in batched]

        def on_a_shard(*shards: Any) -> list[Any]:
            parts = zip(call(*shards), batched[len(inputs) :], strict=True)
            return [jax.lax.psum(part, axes) if sums_shared and axes and not has else part for part, has in parts]

        return mesh, on_a_shard, shardings[len(inputs) :], tuple(shardings[: len(inputs)])

    factors = [
        " ".join("batch" if has and not axis else f"a{at}_{axis}" for axis in range(len(array.shape)))
        for at, (array, has) in enumerate(zip((*inputs, *results), batched, strict=True))
    ]
    whole = custom_partitioning(call)
    whole.def_partition(
        partition, sharding_rule=f"{', '.join(factors[: len(inputs)])} -> {', '.join(factors[len(inputs) :])}"
    )
    return list(whole(*inputs))
