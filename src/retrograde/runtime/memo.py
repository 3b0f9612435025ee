"""What was worked out for recent calls, in bounded memory."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class Memo(dict[object, T]):
    """When it is full it forgets everything, so that a look-up costs no more than a dict's."""

    def __init__(self, most: int) -> None:
        self.most = most

    def keep(self, key: object, value: T) -> T:
        if len(self) >= self.most:
            self.clear()
        self[key] = value
        return value


class unlocked_cached_property(Generic[T]):
    """`functools.cached_property` as in Python 3.12. In 3.11 it has a lock, which a fork may copy while held."""

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self.compute = compute

    def __get__(self, instance: object, owner: type) -> T:
        if instance is None:
            return self  # type: ignore[return-value]
        value = vars(instance)[self.compute.__name__] = self.compute(instance)
        return value
