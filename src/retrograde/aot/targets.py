"""C++ that holds a gradient for each group of GPUs, and picks one when it runs."""

from __future__ import annotations

import re

from retrograde.frontend.architectures import Group

_KERNEL = re.compile(r"^([^\n/]*__global__ [^{;]*\{\n)(.*?^)\}$", re.MULTILINE | re.DOTALL)

# CUDA may run code that was built for an older GPU than the present one.
RUNNING = """\
__global__ void architecture_marker() {{}}

// The `__CUDA_ARCH__` that this file's kernels run with on the present GPU.
inline int running_architecture() {{
#ifdef __CUDA_ARCH_LIST__
  cudaFuncAttributes known;
  rg::check("a gradient", cudaFuncGetAttributes(&known, architecture_marker), "to find code for this GPU");
  return 10 * known.ptxVersion;
#else
  return {};
#endif
}}
"""


def built_only_for(group: Group, text: str) -> str:
    """For other GPUs, which may lack their instructions, the kernels in `text` are empty."""
    return _KERNEL.sub(rf"\1#if !defined(__CUDA_ARCH__) || {group.holds('__CUDA_ARCH__')}\n\2#endif\n}}", text)


def refusing(group: Group) -> str:
    return f"#if defined(__CUDA_ARCH__) && ({group.holds('__CUDA_ARCH__')})\n{group.error_line()}#endif\n"
