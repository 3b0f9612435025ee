"""What pickles and exported graphs share: the version of their format, and a way back to the modules that they name."""

from __future__ import annotations

import weakref
from collections import Counter
from typing import TYPE_CHECKING, Any

from retrograde.errors import Error

if TYPE_CHECKING:
    from retrograde.dispatch.functions import Library

FORMAT = 1

_loads = Counter[str]()
_libraries: weakref.WeakValueDictionary[tuple[str, int], Library] = weakref.WeakValueDictionary()
_stateless: dict[str, tuple[Any, ...]] = {}  # the recipes of those that need not be kept, as they have no variables


def require_format(found: object, what: str) -> None:
    if found != FORMAT:
        raise Error(f"{what} was saved in format {found!r:.20}, and this release reads format {FORMAT}: upgrade it")


def changed_headers(path: str) -> Error:
    return Error(f"the headers that {path} includes are not those with which it was saved: restore them")


def register(library: Library) -> tuple[str, int]:
    """Its identity. Modules of one source, which differ only in their variables, are numbered as they are loaded."""
    fingerprint = library.source.fingerprint + ("f" if library.fast_math else "")
    identity = fingerprint, _loads[fingerprint]
    _loads[fingerprint] += 1
    _libraries[identity] = library
    if not library.source.variables:
        _stateless[fingerprint] = library.recipe
    return identity


def find_library(fingerprint: str, number: int) -> Library | None:
    """The one with this identity, or one as good. A process that has loaded the source less often gives its latest."""
    from retrograde.dispatch.functions import Library

    found = _libraries.get((fingerprint, min(number, _loads[fingerprint] - 1)))
    return found or (Library.load(*_stateless[fingerprint]) if fingerprint in _stateless else None)
