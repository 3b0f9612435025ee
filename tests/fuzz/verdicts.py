"""How a case is run, and how it ended."""

from typing import NamedTuple


class Trial(NamedTuple):
    method: str  # "launch", "differentiate", "pullback", "vjp" or "execute_kernel"
    without: tuple = ()  # transforms
    drawn: int | None = None  # the seed of a random schedule
    deterministic: bool = False
    checked: bool = False
    general: bool = False  # the variant that holds for any launch, which `source` shows
    crowded: bool = False  # as if the launch were many times what the device holds
    cramped: bool = False  # as if a block had hardly any shared memory
    contended: bool = False  # the adjoints of its inputs lie in one array
    frugal: bool = False  # with the smallest scratch_limit that it accepts
    launches: int = 1  # how many of the case's it serves


class Verdict(NamedTuple):
    kind: str  # "right", "unjudged", "refused", or a kind of fault
    detail: str = ""
    trial: Trial | None = None
    launch: int = 0

    @property
    def is_fault(self):
        return self.kind not in ("right", "unjudged", "refused")
