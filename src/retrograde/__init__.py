"""Gradient kernels from unmodified CUDA C++."""

import importlib
import sys
from types import ModuleType
from typing import TYPE_CHECKING

from retrograde.errors import ArgumentError, Error, SourceError

if TYPE_CHECKING:
    from retrograde import jax as jax
    from retrograde import onnx as onnx
    from retrograde import ops
    from retrograde import torch as torch
    from retrograde.api.check import check
    from retrograde.api.forward_mode import differentiate
    from retrograde.api.gradient import gradient
    from retrograde.api.module import compile, load
    from retrograde.elementwise import elementwise

# The frameworks' front doors are left out, so that `from retrograde import *` needs none of them.
__all__ = [
    "ArgumentError",
    "Error",
    "SourceError",
    "check",
    "compile",
    "differentiate",
    "elementwise",
    "gradient",
    "load",
    "ops",
]

_FUNCTIONS = {
    "compile": "api.module",
    "load": "api.module",
    "gradient": "api.gradient",
    "elementwise": "elementwise",
    "differentiate": "api.forward_mode",
    "check": "api.check",
}
_MODULES = ("jax", "onnx", "ops", "torch")


class _Package(ModuleType):
    """Imports each public name at its first use."""

    def __getattr__(self, name: str) -> object:
        if name in _MODULES:
            return importlib.import_module(f"retrograde.{name}")
        if name not in _FUNCTIONS:
            raise AttributeError(f"module 'retrograde' has no attribute '{name}'")
        function = self.__dict__[name] = getattr(importlib.import_module(f"retrograde.{_FUNCTIONS[name]}"), name)
        return function

    def __setattr__(self, name: str, value: object) -> None:
        if name not in _FUNCTIONS or not isinstance(value, ModuleType):  # an import must not hide a like-named function
            super().__setattr__(name, value)

    def __dir__(self) -> list[str]:
        return sorted({*__all__, *_MODULES})


sys.modules[__name__].__class__ = _Package
