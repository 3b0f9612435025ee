"""Trades a kernel's registers for more resident threads. Only a timing shows whether the spills are worth it.

__launch_bounds__(256)   ->   __launch_bounds__(256, 4)
"""

from __future__ import annotations

from retrograde.compiler.context import Context
from retrograde.ir.launch import Launch


def limit_registers(launch: Launch, context: Context) -> None:
    def limit(threads: int) -> bool:
        if threads > context.target.threads_per_processor:
            return False
        launch.keep_resident(threads)
        return True

    context.attempt("limit registers", launch, False, limit)
