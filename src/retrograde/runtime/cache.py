"""The disk cache. Whatever goes wrong with it costs a rebuild, and nothing more."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import pickle
import sys
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from retrograde.limits import delaying_forks

T = TypeVar("T")

SIZE_LIMIT = 1 << 30
_SUFFIX = ".rgcache"
_CHECKSUM_SIZE = hashlib.sha256().digest_size
_unswept = SIZE_LIMIT  # bytes written since the size was last checked; a process checks at its first write


def folder() -> str:
    base = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return os.environ.get("RETROGRADE_CACHE") or os.path.join(base, "retrograde")


def _package_files(directory: str) -> Iterator[tuple[str, int, int]]:
    for entry in os.scandir(directory):
        if entry.name.startswith((".", "__pycache__")):
            continue
        if entry.is_dir():
            yield from _package_files(entry.path)
        else:
            status = entry.stat()
            yield entry.name, status.st_size, status.st_mtime_ns


@functools.cache
def _package_stamp() -> bytes:
    """Changes with any file of retrograde itself, so an upgrade or an edit never meets an old entry."""
    files = sorted(_package_files(os.path.dirname(os.path.dirname(os.path.abspath(__file__)))))
    return hashlib.sha256(repr((sys.version_info[:2], files)).encode()).digest()


def digest(*parts: object) -> str:
    """A key for `parts`, whose `repr` must say all about them and be the same in every process."""
    return hashlib.sha256(_package_stamp() + ascii(parts).encode()).hexdigest()


def _is_private(status: os.stat_result) -> bool:
    """Entries are code, so one that someone else could have written is not trusted."""
    return not hasattr(os, "geteuid") or (status.st_uid == os.geteuid() and not status.st_mode & 0o022)


def fetch(key: str) -> Any:
    """The value stored under a `digest`, or None."""
    path = os.path.join(folder(), key + _SUFFIX)
    try:
        with open(path, "rb") as file:
            data = file.read() if _is_private(os.fstat(file.fileno())) else b""
    except OSError:
        return None
    checksum, payload = data[:_CHECKSUM_SIZE], data[_CHECKSUM_SIZE:]
    if hashlib.sha256(key.encode() + payload).digest() != checksum:
        return None
    with contextlib.suppress(OSError):
        os.utime(path)  # eviction goes by the time of last use
    return pickle.loads(payload)


def store(key: str, value: object) -> None:
    global _unswept
    payload, directory = pickle.dumps(value), folder()
    partial = os.path.join(directory, f"partial-{os.urandom(8).hex()}{_SUFFIX}")
    try:
        os.makedirs(directory, mode=0o700, exist_ok=True)
        with open(partial, "xb", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
            file.write(hashlib.sha256(key.encode() + payload).digest() + payload)
        os.replace(partial, os.path.join(directory, key + _SUFFIX))
    except OSError:
        with contextlib.suppress(OSError):
            os.unlink(partial)
    _unswept += len(payload)
    if _unswept > SIZE_LIMIT // 16:
        _unswept = 0
        shrink(SIZE_LIMIT)


def cached(parts: tuple[object, ...], build: Callable[[], T]) -> T:
    """`build()`, or what it gave before for the same `parts` (see `digest`). The value must be picklable."""
    key = digest(*parts)
    found: tuple[T] | None = fetch(key)
    if found is None:
        with delaying_forks():
            found = (build(),)
        store(key, found)
    return found[0]


def entries() -> list[tuple[float, int, str]]:
    """The time of last use, the size and the path of each entry, the most recent first."""
    found = []
    with contextlib.suppress(OSError), os.scandir(folder()) as listing:
        for entry in listing:
            if entry.name.endswith(_SUFFIX):
                with contextlib.suppress(OSError):
                    status = entry.stat()
                    found.append((status.st_mtime, status.st_size, entry.path))
    return sorted(found, reverse=True)


def shrink(limit: int) -> None:
    """Delete the entries used longest ago, until the rest fit in `limit` bytes."""
    total = 0
    for _, size, path in entries():
        total += size
        if total > limit or not limit:
            with contextlib.suppress(OSError):
                os.unlink(path)
