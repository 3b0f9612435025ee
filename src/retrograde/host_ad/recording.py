"""One run of a host function, from its forward pass to its backward pass (a `Session` of csrc/host_ad/bridge.cpp)."""

from __future__ import annotations

import ctypes
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

from retrograde.dispatch.objects import decode
from retrograde.errors import Error, SourceError
from retrograde.host_ad import bridge
from retrograde.host_ad.backend import Backend
from retrograde.host_ad.code import FailureSite
from retrograde.ir.types import CType, leaves, size_of


class Cost(NamedTuple):
    """Of the last run."""

    kept_bytes: int  # the most that were held at once for the backward pass
    repeated_steps: int  # launches and copies that were run again from a checkpoint


class Recording:
    """All that it holds is freed by `close`, or when it is collected. That includes what `backend` has allocated."""

    def __init__(
        self,
        inputs: Sequence[bridge.BridgeInput],
        backend: Backend,
        options: bridge.BridgeOptions,
        sites: Sequence[FailureSite],
    ) -> None:
        self.inputs = (bridge.BridgeInput * len(inputs))(*inputs)
        self.backend, self.cost, self._sites = backend, Cost(0, 0), sites
        serve = bridge.Serve(backend.serve)
        self._handle = bridge.runner().rg_open(serve, ctypes.byref(backend.answer), ctypes.byref(options))
        self.close = weakref.finalize(self, _close, self._handle, backend, serve)
        self.close.atexit = False

    def record(self, function: int, result: CType | None) -> Any:
        """Runs the printed function at this address, and gives its result."""
        parts = list(leaves(result)) if result else []
        operands = (bridge.BridgeOperand * len(parts))()
        self._attempt(bridge.runner().rg_record, function, len(self.inputs), operands, len(operands))
        data = bytearray(size_of(result) if result else 0)
        for part, operand in zip(parts, operands, strict=True):
            size = size_of(part.type)
            data[part.offset : part.offset + size] = operand.value.to_bytes(8, "little")[:size]
        return decode(result, bytes(data)) if result else None

    def reverse(self) -> None:
        """Once only."""
        self._attempt(bridge.runner().rg_reverse)

    def _attempt(self, entry: Any, *arguments: object) -> None:
        outcome = bridge.Outcome()
        if not entry(self._handle, self.inputs, ctypes.byref(outcome), *arguments) or self.backend.failure:
            raise self._explain(self.backend.failure, outcome)
        self.cost = Cost(outcome.most_kept, outcome.repeated)

    def _explain(self, failure: BaseException | None, outcome: bridge.Outcome) -> BaseException:
        site = self._sites[outcome.site] if outcome.site >= 0 else FailureSite(None)
        if isinstance(failure, SourceError):
            return failure if failure.span else SourceError(site.span, failure.cause, failure.advice)
        if failure is not None and not (isinstance(failure, Error) and site.span):
            return failure
        cause = str(failure or "") or outcome.cause.decode(errors="replace") or site.cause
        if not cause:
            return KeyboardInterrupt()  # only that stops a callback before it can note a failure
        return SourceError(site.span, cause, site.advice) if site.span else Error(cause)


def _close(handle: int, backend: Backend, _serve: object) -> None:
    """The run gives its memory back through the callback, which must live until then."""
    try:
        bridge.runner().rg_close(handle)
    finally:
        backend.release_all()
