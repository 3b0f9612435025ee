"""`rg.torch.load`: a PyTorch extension's own files, with every function differentiable.

`frontend.wrappers` translates the host code to Python. That runs on the objects of this package: tensor operations go
to PyTorch, and each launch to its kernel's operator, so autograd and the tracers see all of it.
"""

from __future__ import annotations

import json
import os
import re
import weakref
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from retrograde.api.module import Path, checked_folders, checked_macros
from retrograde.dispatch.arguments import mismatch
from retrograde.dispatch.functions import Library
from retrograde.dispatch.saving import FORMAT, changed_headers, require_format
from retrograde.dispatch.source import Source
from retrograde.errors import ArgumentError, Error, SourceError
from retrograde.frameworks.execution import Execution, checked_settings
from retrograde.frameworks.torch.extension.bindings import LibraryBinder, ModuleBinder, Namespace, OperatorTable, add
from retrograde.frameworks.torch.extension.files import ExtensionFile, place_of
from retrograde.frameworks.torch.extension.launches import Pattern
from retrograde.frameworks.torch.extension.operations import declarations
from retrograde.frameworks.torch.operators import resolvers
from retrograde.frontend.clang.headers import Sources
from retrograde.frontend.environment import absolute, present_environment
from retrograde.frontend.source_file import read_source

_INSTEAD_OF = {
    "name": "the files say what is bound, so leave it out",
    "extra_include_paths": "pass include_dirs",
    **dict.fromkeys(("extra_cflags", "extra_cuda_cflags"), "pass -D as defines, -I as include_dirs, and fast_math"),
}
_CALLED = re.compile(r"(?:\.|::|->|[\s(,=])(\w+)\s*(?=\()", re.ASCII)
_files: weakref.WeakValueDictionary[str, ExtensionFile] = weakref.WeakValueDictionary()


def load(
    sources: Path | Iterable[Path],
    *,
    include_dirs: Iterable[Path] = (),
    defines: Mapping[str, object] | None = None,
    fast_math: bool = False,
    deterministic: bool = False,
    scratch_limit: int | None = None,
    tune: bool = False,
    **others: object,
) -> Extension:
    """The functions that an extension's .cu and .cpp files bind, and the others that take tensors."""
    for name in others:
        advice = _INSTEAD_OF.get(name, "nothing is built, so leave it out")
        raise ArgumentError(f"rg.torch.load takes no '{name}': {advice}")
    given = [sources] if isinstance(sources, str | os.PathLike) else sources
    paths = list(given) if isinstance(given, Iterable) else [given]
    if not paths or not all(isinstance(path, str | os.PathLike) for path in paths):
        raise mismatch("rg.torch.load", "the path of a .cu or .cpp file, or a list of them", sources)
    settings = {"deterministic": deterministic, "scratch_limit": scratch_limit, "tune": tune}
    texts = {absolute(path): read_source(path) for path in paths}
    return Extension(texts, checked_folders(include_dirs), checked_macros(defines), bool(fast_math), settings)


def _source(text: str, path: str, folders: list[str], macros: dict[str, str]) -> Source:
    """With the macros that PyTorch's build gives, and declarations of the operations that it or its headers name."""
    texts = Sources(text, path, folders, macros, present_environment()).texts
    words = {word for text in texts.values() for word in _CALLED.findall(text)}
    parts = zip(("MAJOR", "MINOR", "PATCH"), re.findall(r"\d+", torch.__version__), strict=False)
    version = {f"TORCH_VERSION_{part}": number for part, number in parts}
    ours = {"RG_EXTENSION": "1", "TORCH_EXTENSION_NAME": "extension", **declarations(words)}
    return Source(text, path, folders, version | macros | ours)


class Extension(Namespace):
    """What `load` gives."""

    def __init__(
        self,
        texts: dict[str, str],
        folders: list[str],
        macros: dict[str, str],
        fast_math: bool,
        settings: dict[str, Any],
    ) -> None:
        """`texts` are by their paths."""
        super().__init__(", ".join(map(os.path.basename, texts)))
        self._rg_recipe, self._rg_files = (texts, folders, macros, fast_math, settings), list[ExtensionFile]()
        options, limit = checked_settings(settings)
        for path, text in texts.items():
            source = _source(text, path, folders, macros)
            identity = json.dumps([source.fingerprint_with(macros), fast_math, settings], default=int)
            file = _files[identity] = ExtensionFile(
                Library(source, fast_math), self._rg_files, identity, options, limit
            )
            self._rg_files.append(file)
        self._rg_bind()

    def _rg_bind(self) -> None:
        table = OperatorTable()
        for file in self._rg_files:
            for name, where in file.translated.blocks:
                try:
                    file.names[name]([LibraryBinder(table, *where.split()) if where else ModuleBinder(self)])
                except SourceError as error:
                    raise SourceError(error.span or place_of(error), error.cause, error.advice) from None
        table.publish(self)
        for file in self._rg_files:
            for name, (own, prototype) in file.translated.public.items():
                if name not in vars(self):
                    add(self, name, (file.names[own], prototype), [])
        if not dir(self):
            raise Error(
                f"{self._rg_name}: no function here is bound or takes tensors. Add the file that has PYBIND11_MODULE "
                "or TORCH_LIBRARY, or use rg.load for bare kernels"
            )

    def __reduce__(self) -> tuple[Any, ...]:
        identities = [file.identity for file in self._rg_files]
        return unpickle, ({"format": FORMAT, "recipe": self._rg_recipe, "files": identities},)


def unpickle(state: dict[str, Any]) -> Extension:
    """Saved files name this function. They hold the sources' own text, and headers are read again."""
    require_format(state.get("format"), "this extension")
    extension = Extension(*state["recipe"])
    for file, identity in zip(extension._rg_files, state["files"], strict=True):
        if file.identity != identity:
            raise changed_headers(file.library.source.path)
    return extension


def _resolve(key: str) -> Execution | None:
    """The operator that a graph names."""
    if not key.startswith('{"format": ') or "file" not in (described := json.loads(key)):
        return None
    require_format(described["format"], "this graph")
    if (file := _files.get(described["file"])) is None:
        raise Error(
            f"this graph launches {described['kernel'][-1]}, from an extension that is not loaded: load the same "
            "files, with the same options, and keep the result"
        )
    pointers, dtypes, variables = described["pattern"]
    pattern = Pattern(tuple(one and tuple(one) for one in pointers), tuple(dtypes), tuple(variables))
    return file.kernel(*described["kernel"]).operator(pattern, tuple(described["blank"])).execution


resolvers.append(_resolve)
