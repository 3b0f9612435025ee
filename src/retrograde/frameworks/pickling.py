"""Pickles an operator's callbacks. They are mostly lambdas, which `pickle` cannot name, and so go by value."""

from __future__ import annotations

import contextvars
import pickle
from collections.abc import Callable
from typing import Any

from retrograde.errors import Error

_by_value = contextvars.ContextVar("by_value", default=False)


class Pickled:
    """Unpickles as `callback` itself."""

    def __init__(self, callback: Callable[..., Any]) -> None:
        self.callback = callback

    def __reduce__(self) -> tuple[Any, ...]:
        import cloudpickle

        token = _by_value.set(True)
        try:
            return pickle.loads, (cloudpickle.dumps(self.callback),)
        except (pickle.PicklingError, TypeError) as error:
            raise Error(
                f"an operator's callback, {self.callback!r}, refers to what cannot be pickled: {error}"
            ) from None
        finally:
            _by_value.reset(token)


def picklable(value: Any) -> Any:
    """A callback may refer to the model that holds its operator. That is then met again within cloudpickle's stream."""
    if isinstance(value, dict):
        return {name: picklable(item) for name, item in value.items()}
    is_nameless = "<" in getattr(value, "__qualname__", "") or getattr(value, "__module__", "") == "__main__"
    return Pickled(value) if callable(value) and is_nameless and not _by_value.get() else value
