"""What `vjp` gives."""

from __future__ import annotations

import weakref
from collections.abc import Mapping
from typing import Any

from retrograde.dispatch.arguments import Arguments
from retrograde.dispatch.keeping import Keeper
from retrograde.dispatch.launching import stream_handle
from retrograde.plan.plan import LaunchShape
from retrograde.runtime.device import get_device


class BackwardPass:
    """The gradient of a launch that has run. It holds the arguments, and frees what was kept when it is dropped."""

    def __init__(self, keeper: Keeper, shape: LaunchShape, call: Arguments) -> None:
        self._keeper, self._shape, self._call, self._stream, self._kept = keeper, shape, call, call.stream, 0
        self._keeping = None if 0 in shape[0] else keeper.prepare(shape, call)
        if self.saved_bytes:
            self._kept, free = (call.like or get_device(call.device)).allocate(self.saved_bytes, self._stream)
            weakref.finalize(self, free, self._kept).atexit = False
        if self._keeping:
            self._keeping.launch(call, self._kept)

    @property
    def saved_bytes(self) -> int:
        """What the launch kept, beside its arguments."""
        return self._keeping.nbytes if self._keeping else 0

    def __call__(self, seeds: Mapping[str, Any], stream: Any = None, check: bool = False) -> dict[str, Any]:
        """What `pullback` would have given before the launch. It may be called again."""
        call = self._call.again(stream_handle(stream))
        call.check = bool(check)
        if not self._keeping:
            return self._keeper.serving.pullback(self._shape, call, seeds)
        gradients = self._keeping.pullback(call, self._kept, seeds)
        device = get_device(call.device)
        if self._kept and call.stream != self._stream and not device.is_capturing(call.stream):
            device.synchronize(call.stream)  # what was kept is freed in the order of the forward's stream
        return gradients

    def __repr__(self) -> str:
        return f"<backward of {self._keeper.instance.function.signature.name}, keeping {self.saved_bytes:,} bytes>"
