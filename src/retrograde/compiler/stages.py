"""Runs the stages of a pipeline, and holds each to leaving valid IR."""

from __future__ import annotations

from collections.abc import Callable
from typing import ParamSpec, TypeVar

from retrograde.ir.core import Function, Region
from retrograde.ir.launch import Launch
from retrograde.ir.ops import Parallel
from retrograde.ir.verify import verify

Operands = ParamSpec("Operands")
Result = TypeVar("Result")


class Stages:
    """For one launch, and what the host does before it."""

    def __init__(self, launch: Launch, host: Region) -> None:
        self.launch, self.host = launch, host

    def __call__(self, stage: Callable[Operands, Result], *args: Operands.args, **options: Operands.kwargs) -> Result:
        result, own = stage(*args, **options), self.launch.function.body
        host = [op for op in self.host.ops if not isinstance(op, Parallel)]
        try:
            verify(Function("", Region([*own.params, *self.host.params], [*host, *own.ops])))
        except AssertionError as error:
            error.add_note(f"after the stage {stage.__name__}")
            raise
        return result
