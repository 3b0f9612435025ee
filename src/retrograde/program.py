"""The released name of `KernelCode`, for programs that compile a gradient's `source` themselves."""

from retrograde.plan.plan import KernelCode

__all__ = ["KernelCode"]
