"""What was worked out for recent calls, in bounded memory."""

from __future__ import annotations

from typing import TypeVar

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
