"""A compilation changes Python's settings only while it runs."""

import gc
import sys

import pytest

import retrograde as rg
from retrograde.limits import compilation, compiling


def test_the_settings_come_back_when_the_last_of_overlapping_compilations_ends():
    usual, first, second = sys.getrecursionlimit(), compiling(5000), compiling(300)
    first.__enter__(), second.__enter__()
    assert (sys.getrecursionlimit(), gc.isenabled()) == (usual + 5000, False)
    first.__exit__(None, None, None)
    assert (sys.getrecursionlimit(), gc.isenabled()) == (usual + 300, False)
    second.__exit__(None, None, None)
    assert (sys.getrecursionlimit(), gc.isenabled()) == (usual, True)


def test_recursion_without_end_is_a_source_error():
    def descend():
        descend()

    with pytest.raises(rg.SourceError, match="nested too deeply"):
        compilation(descend)()


def test_a_limit_that_the_user_sets_during_a_compilation_stays():
    usual = sys.getrecursionlimit()
    try:
        with compiling(5000):
            sys.setrecursionlimit(usual + 7)
        assert sys.getrecursionlimit() == usual + 7
    finally:
        sys.setrecursionlimit(usual)
