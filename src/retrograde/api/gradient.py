"""`rg.gradient`, and the two conventions for calling what it gives."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from retrograde.api.explain import explain_program, explanation
from retrograde.api.module import target_of
from retrograde.api.source import general_source
from retrograde.api.vjp import BackwardPass, CheckedCall
from retrograde.dispatch.adjoints import declared_names, miscounted, parse_names, split_launch_options
from retrograde.dispatch.aliasing import Groups, InPlace, find_groups
from retrograde.dispatch.arguments import Arguments
from retrograde.dispatch.fast_path import WarmCalls
from retrograde.dispatch.functions import Callee, Instantiation
from retrograde.dispatch.instances import Instance
from retrograde.dispatch.keeping import Keeper
from retrograde.dispatch.launching import launch_shape, stream_handle
from retrograde.dispatch.untyped import typed_by_arguments, typed_by_call
from retrograde.errors import ArgumentError
from retrograde.host_ad.placement import require_no_device
from retrograde.host_ad.programs import Cost, HostProgram
from retrograde.plan.request import Request


def gradient(
    function: object,
    names: str | Iterable[str] | None = None,
    *,
    deterministic: bool = False,
    scratch_limit: int | None = None,
    tune: bool = False,
) -> Gradient:
    """The gradient of a kernel or function, between the outputs and the inputs in `names`.

    Without names, every floating-point parameter is taken. `deterministic` gives the same bits on every run, and
    `scratch_limit` bounds the bytes of temporary memory. `tune` times other schedules at the first call on a GPU.
    """
    target = target_of(function, "rg.gradient")
    options = checked_options(deterministic, scratch_limit, tune)
    return Gradient(target, parse_names(names, target.name, target.parameter_names), options, scratch_limit)


def checked_options(deterministic: bool, scratch_limit: int | None, tune: bool = False) -> Request:
    for name, flag in ("deterministic", deterministic), ("tune", tune):
        if not isinstance(flag, bool):
            raise ArgumentError(f"{name} needs True or False, got {flag!r:.80}")
    if scratch_limit is not None and not (hasattr(scratch_limit, "__index__") and scratch_limit >= 0):
        raise ArgumentError(f"scratch_limit needs a count of bytes or None, got {scratch_limit!r:.80}")
    return Request((), deterministic=deterministic, tunes=tune)


class Gradient:
    """What `rg.gradient` gives."""

    def __init__(
        self, target: Callee, names: frozenset[str] | None, options: Request, scratch_limit: int | None = None
    ) -> None:
        self._target, self._names, self._options = target, names, options.within(scratch_limit)
        self._scratch_limit = scratch_limit
        self._limit = -1 if scratch_limit is None else min(operator.index(scratch_limit), 1 << 62)
        self._instances: dict[Instantiation, Instance] = {}
        self._in_place: dict[tuple[Instance, Groups], InPlace] = {}
        self._keepers: dict[Instance | InPlace, Keeper] = {}
        self._warm_executions, self._warm_pullbacks = WarmCalls(), WarmCalls()
        self._warm_vjps = WarmCalls(), WarmCalls()
        self._programs: dict[Instantiation, HostProgram] = {}
        fixed = target.fixed
        self._program = self._host_program(fixed) if fixed and fixed.signature.is_program else None
        self._fixed = self._instance(fixed) if fixed and not self._program and not fixed.usage.only_moved else None
        if fixed and not self._program and not self._fixed:
            with contextlib.suppress(ArgumentError):  # a call may yet show that a name holds floats
                self._instance(fixed)
        self._may_omit = names is None and (not self._fixed or any(slot.is_inferred for slot in self._fixed.slots))
        self._usual_count = self._fixed and len(target.parameter_names) + len(self._fixed.parameters)
        self._with_names: dict[frozenset[str], Gradient] = {}

    def _host_program(self, function: Instantiation) -> HostProgram:
        if function not in self._programs:
            program = HostProgram(function, self._names, self._options, self._limit)
            program.require_an_output()
            self._programs[function] = program
        return self._programs[function]

    def _instance(self, function: Instantiation) -> Instance:
        if function not in self._instances:
            self._instances[function] = Instance(function, self._names, self._options, self._limit)
        return self._instances[function]

    def _resolve(self, args: Sequence[object]) -> Instance:
        return self._fixed or self._instance(typed_by_arguments(self._target.resolve(args), args))

    def _bind(self, args: Sequence[object], stream: int | None) -> tuple[Instance, Arguments]:
        function = self._fixed.function if self._fixed else self._target.resolve(args)
        call = function.bind(args, stream)
        return self._fixed or self._instance(typed_by_call(function, call)), call

    def _resolve_any(self, args: Sequence[object]) -> Instance | HostProgram:
        function = self._target.resolve(args)
        if function.signature.is_program:
            return self._host_program(function)
        return self._instance(typed_by_arguments(function, args))

    def _of_declared_floats(self, args: Sequence[object]) -> Gradient | None:
        """With no names, a call may leave out the adjoints of the pointers that are not declared as floats."""
        names = self._may_omit and declared_names(self._target, args, lambda given: self._resolve_any(given).slots)
        if names and names not in self._with_names:
            self._with_names[names] = Gradient(self._target, names, self._options, self._scratch_limit)
        return self._with_names[names] if names else None

    def _serving(self, instance: Instance, call: Arguments) -> Instance | InPlace:
        if not (groups := find_groups(instance, call)):
            return instance
        if (instance, groups) not in self._in_place:
            self._in_place[instance, groups] = InPlace(instance, groups)
        return self._in_place[instance, groups]

    def _keeper(self, instance: Instance, call: Arguments) -> Keeper:
        serving = self._serving(instance, call)
        return self._keepers.get(serving) or self._keepers.setdefault(serving, Keeper(serving))

    def _require(self, kernel: bool, method: str) -> None:
        if kernel != (self._target.kind == "kernel"):
            what, other = ("a function", "execute") if kernel else ("a kernel", "execute_kernel or pullback")
            raise ArgumentError(f"{self._target.name} is {what}, so its gradient takes {other}, not {method}")

    def _program_for(self, method: str, args: Sequence[object], device: object) -> HostProgram | None:
        """None for a kernel, whose `args` must start with a grid and a block."""
        if self._target.kind != "kernel" and isinstance(program := self._resolve_any(args), HostProgram):
            return program
        self._require(True, method)
        if len(args) < 2 or device is not None:
            raise ArgumentError(f"{method} of a kernel takes a grid, a block and its arguments, and no device")
        return None

    def execute_kernel(self, grid: Any, block: Any, /, *args: Any, check: bool = False) -> None:
        """Add to the adjoints of what the kernel reads, and zero those of what it overwrites.

        Takes the kernel's arguments as they were before its launch, then an adjoint for each name, in the order of
        the parameters. `shared_mem` and `stream` may come first, together. `check` is as for `pullback`.
        """
        items = (*args, grid, block, 0)
        if len(args) == self._usual_count and not check and self._warm_executions.repeat(items, None) is not None:
            return
        self._require(True, "execute_kernel")
        if self._may_omit and (declared := self._of_declared_floats(args)):
            declared.execute_kernel(grid, block, *args, check=check)
            return
        count, shared_mem, stream = len(self._target.parameter_names), 0, None
        if len(args) != self._usual_count:
            shared_mem, stream, args = split_launch_options(
                args, self._target, self._names, lambda given: self._resolve(given[:count]).parameters, "adjoints"
            )
            items = (*args, grid, block, shared_mem)
            if not check and self._warm_executions.repeat(items, stream) is not None:
                return
        shape = launch_shape(grid, block, shared_mem)
        instance, call = self._bind(args[:count], stream)
        call.check = bool(check)
        self._serving(instance, call).execute(shape, call, args[count:])
        if instance.function.is_flat and not check:
            self._warm_executions.remember(items, call, {})

    def pullback(
        self,
        grid: Any,
        block: Any,
        /,
        *args: Any,
        seeds: Mapping[str, Any],
        shared_mem: int = 0,
        stream: Any = None,
        check: bool = False,
    ) -> dict[str, Any]:
        """Fresh gradients of the named inputs, from `seeds`, the gradients of the named outputs. Changes nothing.

        With `check`, it raises at the operation that makes a NaN or an infinity in them.
        """
        self._require(True, "pullback")
        stream = stream_handle(stream)
        items = (*args, *seeds.values(), grid, block, shared_mem, *seeds) if type(seeds) is dict and not check else ()
        gradients = self._warm_pullbacks.repeat(items, stream)
        if gradients is None:
            shape = launch_shape(grid, block, shared_mem)
            instance, call = self._bind(args, stream)
            call.check = bool(check)
            gradients = self._serving(instance, call).pullback(shape, call, seeds)
            if items and instance.function.is_flat:
                self._warm_pullbacks.remember(items, call, gradients)
        return gradients

    def vjp(self, grid: Any, block: Any, /, *args: Any, shared_mem: int = 0, stream: Any = None) -> BackwardPass:
        """Launch the kernel, and keep what its gradient needs. The result takes seeds, and gives what `pullback` does.

        Until it has been called, the arguments must stay as the launch left them.
        """
        self._require(True, "vjp")

        def check(stream: int | None) -> CheckedCall:
            shape = launch_shape(grid, block, shared_mem)
            instance, call = self._bind(args, stream)
            return CheckedCall.of(self._keeper(instance, call), shape, call)

        shape = grid, block, shared_mem
        return BackwardPass(self._target.name, args, shape, stream_handle(stream), check, self._warm_vjps)

    def execute(self, *args: Any, device: Any = None) -> Any:
        """Call the function, give its result, and add that result's gradient to the adjoints after the arguments.

        `device` says where a host function's launches run, if its arrays do not.
        """
        self._require(False, "execute")
        count = len(self._target.parameter_names)
        if declared := self._of_declared_floats(args):
            result = declared.execute(*args, device=device)
            self._program = declared._program
            return result
        instance = self._resolve_any(args[:count])
        function = instance.function
        if len(args) != count + len(instance.parameters):
            raise miscounted("execute", self._target, instance.parameters, "adjoints", len(args))
        if isinstance(instance, HostProgram):
            self._program = instance
            return instance.run(args[:count], args[count:], device)
        require_no_device(function, device)
        call = function.bind(args[:count])
        return self._serving(instance, call).call(call, args[count:])

    @property
    def cost(self) -> Cost:
        """What the last `execute` of a host function kept for the backward pass, and how many steps it repeated."""
        return self._program.cost if self._program else Cost(0, 0)

    @property
    def source(self) -> str:
        """CUDA text that holds for any launch, in `execute_kernel`'s convention. Of a host function, its C++."""
        if self._program and self._target.fixed:
            return self._program.code.text
        if self._target.fixed is None:
            raise ArgumentError(
                f"{self._target.name} is chosen by its arguments, so it has no one source: name it in full, as in "
                'module["k<float>"], or use explain'
            )
        readable = self._options.without("persistent blocks", "cross lanes")  # keeps the forward's launch, if it can
        instance = self._instance(self._target.fixed)
        request = readable._replace(named=instance.named)
        return general_source(instance.function, request)

    def explain(self, /, *args: Any, shared_mem: int = 0, profile: bool = False, device: Any = None) -> str:
        """What `pullback` costs for this launch, where and why; its decisions; its code. `profile` times it too.

        A kernel's arguments follow its grid and block. A host function is run, on copies, and each kernel explained.
        """
        if program := self._program_for("explain", args, device):
            return explain_program(program, args, device, profile)
        shape = launch_shape(args[0], args[1], shared_mem)
        instance, call = self._bind(args[2:], None)
        if 0 in shape[0]:
            return "The grid is empty, so nothing runs."
        return explanation(self._serving(instance, call).rehearse(shape, call, profile))

    def _repr_html_(self) -> str | None:
        """In a notebook, the highlighted source."""
        if self._fixed is None:
            return None
        from pygments import formatters, highlight, lexers  # IPython depends on it

        return str(highlight(self.source, lexers.CudaLexer(), formatters.HtmlFormatter(noclasses=True)))

    def __repr__(self) -> str:
        names = self._fixed.parameters if self._fixed else sorted(self._names or ())
        return f"<gradient of {self._target.name}{' in ' if names else ''}{', '.join(names)}>"
