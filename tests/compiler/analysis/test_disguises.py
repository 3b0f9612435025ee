"""Right or refused: a value that travels in disguise never loses its derivative silently."""

import pytest
import torch
from harness import Launch, kernels, normal

import retrograde as rg

FOLLOWED = [
    "untyped_scratch",
    "device_variable",
    "two_names_for_extern_shared",
    "copied_as_int4",
    "stored_as_int4",
    "copied_by_memcpy",
    "moved_as_a_double",
    "kept_in_an_integer_array",
    "address_in_shared_memory",
    "address_in_a_local_array",
    "shuffled_as_an_integer",
    "through_a_union",
    "loaded_by_ptx",
    "recursion",
    "function_pointer",
    "both_store_then_read_back",
    "summed_in_scratch",
    "input_changed_and_put_back",
]
REFUSED = {
    "copied_as_bytes": "another type",
    "address_as_an_integer": "integer is turned into a pointer",
    "address_shuffled": "integer is turned into a pointer",
    "address_in_scratch": "pointers kept in",
    "output_s_address_in_scratch": "pointers kept in",
}


@pytest.mark.parametrize("name", FOLLOWED)
def test_followed(name, device):
    arguments = {"y": torch.zeros(32), "x": normal(32), "scratch": torch.zeros(64)}
    launch = Launch(kernels("disguises")[name], "y, x", 1, 32, arguments, shared_mem=128)
    launch.expect(lambda a: {"y": a.x * a.x[torch.arange(32) ^ 1]}).check(device)


@pytest.mark.parametrize("name", REFUSED)
def test_refused(name):
    with pytest.raises(rg.SourceError, match=rf"disguises\.cu:\d+:\d+: .*{REFUSED[name]}"):
        rg.gradient(kernels("disguises")[name], "y, x")
