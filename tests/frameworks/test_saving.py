"""What users save: pickled operators, modules and extensions, and exported programs. A new process opens each."""

import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import retrograde as rg
from retrograde.dispatch.functions import Library
from retrograde.frameworks.torch.extension import unpickle

EXTENSION = Path(__file__).parents[2] / "examples" / "bilateral.cu"
SQUARE = "__global__ void square(float* y, const float* x) { y[threadIdx.x] = x[threadIdx.x] * x[threadIdx.x]; }"
MODEL = f"""
import sys, torch, retrograde as rg, retrograde.torch

class Model(torch.nn.Module):
    def __init__(self, source):
        super().__init__()
        module = rg.load(source)
        module["gain"] = 3
        shapes = {{"y": lambda a: a["in"].shape}}
        self.amplify = rg.torch.function(module.amplify, outputs=shapes, launch=lambda a: (1, a["in"].numel()))
        self.extension, self.weights = rg.torch.load({str(EXTENSION)!r}), torch.nn.Parameter(torch.ones(25))

    def forward(self, x):
        return self.extension.forward(self.amplify(x), self.weights, x.new_zeros(1))

def report(function):
    x = torch.tensor([[1.0, 2.0]], requires_grad=True)
    y = function(x)
    print(*y[0].tolist(), *torch.autograd.grad(y.sum(), x)[0][0].tolist())

action, source, folder = sys.argv[1:]
if action == "save":
    torch.save(model := Model(source), folder + "/model.pt")
    torch.export.save(torch.export.export(model, (torch.ones(1, 2),)), folder + "/model.pt2")
else:
    exported = torch.export.load(folder + "/model.pt2").module()
    try:
        report(exported)
    except rg.Error as error:
        print("is not loaded" in str(error))
    report(model := torch.load(folder + "/model.pt", weights_only=False))
    report(exported)
"""


def test_a_new_process_opens_a_saved_model_and_runs_an_exported_program(source, tmp_path):
    outputs = [
        subprocess.check_output([sys.executable, "-c", MODEL, action, source, tmp_path], text=True)
        for action in ("save", "load")
    ]
    assert outputs[1].splitlines() == ["True", "7.5 7.5 6.0 12.0", "7.5 7.5 6.0 12.0"]  # the mean of 3 and 12


def library_from(state):
    library = Library.__new__(Library)
    library.__setstate__(state)
    return library


def test_format_1_still_opens():
    state = {
        "format": 1,
        "recipe": (SQUARE, "a.cu", [], {}, False),
        "fingerprint": "948d2fdbff8ca736f191d53e",
        "variables": {},
    }
    assert library_from(state).source.names == ["square"]
    text = "#include <torch/extension.h>\ntorch::Tensor twice(torch::Tensor x) { return 2 * x; }"
    settings = {"deterministic": False, "scratch_limit": None, "tune": False}
    identity = '["f76f6b65e695ed62daefddc8", false, {"deterministic": false, "scratch_limit": null, "tune": false}]'
    extension = unpickle({"format": 1, "recipe": ({"a.cu": text}, [], {}, False, settings), "files": [identity]})
    assert_close(extension.twice(torch.ones(1)), torch.tensor([2.0]))


def test_a_later_format_is_named():
    for open_it in library_from, unpickle:
        with pytest.raises(rg.Error, match="saved in format 2, and this release reads format 1"):
            open_it({"format": 2})


def test_a_changed_header_is_noticed(tmp_path):
    (tmp_path / "scale.h").write_text("#define SCALE 2")
    module = rg.compile(
        '#include "scale.h"\n__device__ float f(float x) { return SCALE * x; }', include_dirs=[tmp_path]
    )
    saved = pickle.dumps(module.f)
    assert pickle.loads(saved)(1.0) == 2
    (tmp_path / "scale.h").write_text("#define SCALE 30")
    with pytest.raises(rg.Error, match="are not those with which it was saved"):
        pickle.loads(saved)
