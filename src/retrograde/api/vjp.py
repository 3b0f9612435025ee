"""What `vjp` gives."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from retrograde.dispatch.arguments import Arguments
from retrograde.dispatch.fast_path import WarmCalls
from retrograde.dispatch.keeping import Keeper, Keeping
from retrograde.dispatch.launching import stream_handle
from retrograde.plan.plan import LaunchShape
from retrograde.runtime.device import get_device
from retrograde.runtime.memo import unlocked_cached_property


class CheckedCall(NamedTuple):
    """A call that has passed all checks."""

    keeper: Keeper
    shape: LaunchShape
    call: Arguments
    keeping: Keeping | None  # None for an empty grid

    @staticmethod
    def of(keeper: Keeper, shape: LaunchShape, call: Arguments) -> CheckedCall:
        return CheckedCall(keeper, shape, call, None if 0 in shape[0] else keeper.prepare(shape, call))


class BackwardPass:
    """The gradient of a launch that has run. It holds the arguments, and frees what was kept when it is dropped."""

    def __init__(
        self,
        name: str,
        args: tuple[Any, ...],
        shape: tuple[Any, ...],
        stream: int | None,
        check: Callable[[int | None], CheckedCall],
        warm: tuple[WarmCalls, WarmCalls],
    ) -> None:
        """`warm` has the forward and the backward calls that keep nothing, and so need no checks if they come again."""
        self._name, self._args, self._shape, self._check, self._stream = name, args, shape, check, stream
        self._warm, self._kept, self._saved_bytes, self._may_repeat = warm[1], 0, 0, True
        if warm[0].repeat(items := (*args, *shape), stream) is not None:
            return
        keeper, _, call, keeping = self._checked
        self._saved_bytes, self._stream = keeping.nbytes if keeping else 0, call.stream
        self._may_repeat = keeper.instance.function.is_flat and not self._saved_bytes
        if self._saved_bytes:
            self._kept, free = (call.like or get_device(call.device)).allocate(self._saved_bytes, call.stream)
            weakref.finalize(self, free, self._kept).atexit = False
        if keeping:
            launched = keeping.launch(call, self._kept)
            keeping.send_counts(self._kept, call.stream, self)
            if self._may_repeat:
                warm[0].remember(items, launched, {})

    @unlocked_cached_property
    def _checked(self) -> CheckedCall:
        return self._check(self._stream)

    @property
    def saved_bytes(self) -> int:
        """What the launch kept, beside its arguments."""
        return self._saved_bytes

    def __call__(self, seeds: Mapping[str, Any], stream: Any = None, check: bool = False) -> dict[str, Any]:
        """What `pullback` would have given before the launch. It may be called again."""
        stream, may_repeat = stream_handle(stream), self._may_repeat and type(seeds) is dict and not check
        items = (*self._args, *seeds.values(), *self._shape, *seeds) if may_repeat else ()
        if items and (gradients := self._warm.repeat(items, stream)) is not None:
            return gradients
        keeper, shape, call, keeping = self._checked
        call = call.again(stream)
        call.check, call.written = bool(check), ()
        if not keeping:
            return keeper.serving.pullback(shape, call, seeds)
        call = keeping.extended(call, self._kept)
        gradients, device = keeping.pullback(call, seeds), get_device(call.device)
        if items:
            self._warm.remember(items, call, gradients)
        if self._kept and call.stream != self._stream and not device.is_capturing(call.stream):
            device.synchronize(call.stream)  # what was kept is freed in the order of the forward's stream
        return gradients

    def __repr__(self) -> str:
        return f"<backward of {self._name}, keeping {self.saved_bytes:,} bytes>"
