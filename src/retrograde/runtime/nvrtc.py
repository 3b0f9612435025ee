"""The released name of `compile_cubin`, for programs that compile a gradient's `source` themselves."""

from retrograde.runtime.cuda.nvrtc import compile_cubin

__all__ = ["compile_cubin"]
