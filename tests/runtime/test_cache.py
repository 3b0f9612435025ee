"""Whatever happens to the cache costs only a rebuild."""

import itertools
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from retrograde.runtime import cache


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("RETROGRADE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def build():
    return itertools.count().__next__


def test_an_entry_is_reused_and_private(folder, build):
    assert [cache.cached((key,), build) for key in "aba"] == [0, 1, 0]
    assert [path.stat().st_mode & 0o077 for path in (folder, *folder.iterdir())] == [0, 0, 0]


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.write_bytes(b""),
        lambda path: path.write_bytes(path.read_bytes()[:-1]),
        lambda path: path.write_bytes(path.read_bytes().replace(b"K\0", b"K\7")),
        lambda path: path.chmod(0o666),
    ],
)
def test_a_damaged_or_unprotected_entry_is_rebuilt(folder, build, damage):
    cache.cached(("a",), build)
    damage(*folder.iterdir())
    assert [cache.cached(("a",), build) for _ in range(2)] == [1, 1]


def test_a_folder_that_cannot_be_made(folder, build):
    folder.write_text("a file is in the way")
    assert [cache.cached(("a",), build) for _ in range(2)] == [0, 1]


def test_a_full_disk_leaves_nothing_behind(folder, build, monkeypatch):
    def fail(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "replace", fail)
    assert cache.cached(("a",), build) == 0
    assert not list(folder.iterdir())


def test_the_size_is_bounded_and_what_is_in_use_stays(folder, monkeypatch):
    monkeypatch.setattr(cache, "SIZE_LIMIT", 5000)
    folder.mkdir()
    (folder / "notes.txt").write_text("not ours")
    for key in range(20):
        cache.cached((key,), lambda: bytes(1000))
        for _, _, path in cache.entries():
            os.utime(path, (0, os.stat(path).st_mtime - 1))  # a file system's clock may be coarse
        assert cache.fetch(cache.digest(0))
    assert len(cache.entries()) == 4
    assert (folder / "notes.txt").exists()


def test_readers_never_see_half_an_entry(folder):
    key, value = cache.digest("a"), bytes(1 << 18)
    cache.store(key, value)
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(lambda _: cache.store(key, value) or cache.fetch(key) == value, range(60)))
