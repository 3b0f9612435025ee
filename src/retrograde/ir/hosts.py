"""What the IR of a host function adds: launches, and requests to the run that records it (csrc/host_ad)."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from retrograde.ir.core import Buffer, Entry, Function, Op, Value
from retrograde.ir.ops import Opaque
from retrograde.ir.types import PointerType, Scalar, Signature


class Service(Opaque):
    """A statement that uses `run`. `what` is the method's name."""

    def __init__(self, what: str, template: str, operands: Iterable[Value], results: Iterable[Scalar] = ()) -> None:
        super().__init__(what, template, operands, results, "memory")


class KernelLaunch(Op):
    """Operands: the grid, the block, the bytes of shared memory, the kernel's flattened parameters, its variables."""

    def __init__(self, number: int, operands: Iterable[Value]) -> None:
        super().__init__(operands)
        self.number = number

    @property
    def arguments(self) -> list[Value]:
        return self.operands[7:]


class External(Op):
    """A call of a function that is compiled elsewhere. `arrays` has the type of each operand that leads to data."""

    def __init__(
        self,
        name: str,
        symbol: str,
        operands: Iterable[Value],
        results: Iterable[Scalar],
        arrays: dict[int, PointerType],
    ) -> None:
        super().__init__(operands, results)
        self.name, self.symbol, self.arrays = name, symbol, arrays
        self.advice = ""  # the custom derivative to write


class HostEntry(Entry):
    """A host function that launches kernels or manages memory, with the kernels that it numbers."""

    def __init__(
        self, signature: Signature, function: Function, variables: Sequence[Buffer], kernels: Sequence[Entry]
    ) -> None:
        super().__init__(signature._replace(is_program=True), function, variables)
        self.kernels = list(kernels)
