"""Threads and processes share a module and a cache, and whatever befalls the cache, the gradient is right."""

import ctypes
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import retrograde as rg

SOURCE = """
template <class T>
__global__ void cube(T* y, const T* x, T scale) {
  T own = x[threadIdx.x];
  y[threadIdx.x] = scale * own * own * own;
}
"""
SCRIPT = f"""
import numpy as np, retrograde as rg
x = np.float32([1, 2, 3])
gradient = rg.gradient(rg.compile({SOURCE!r})["cube<float>"])
print(gradient.pullback(1, 3, x.copy(), x, 2.0, seeds={{"y": np.ones_like(x)}})["x"].tolist())
"""
RIGHT = "[6.0, 24.0, 54.0]\n"

# Each write to the cache passes a limit on the size of files, which the system answers with an error or a signal.
WITH_LITTLE_ROOM = """
import resource, signal
from retrograde.runtime import cache
signal.signal(signal.SIGXFSZ, signal.{action})
def store(*arguments, store=cache.store, usual=resource.getrlimit(resource.RLIMIT_FSIZE)):
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (20, usual[1]))
    store(*arguments)
    resource.setrlimit(resource.RLIMIT_FSIZE, usual)
cache.store = store
"""
# Permissions do not bind the superuser, so this refuses in their place.
READ_ONLY = """
import os, sys
def refuse(event, arguments):
    writes = event in ("os.utime", "os.rename", "os.remove") or (event == "open" and arguments[2] & os.O_WRONLY)
    if writes and str(arguments[0]).startswith(os.environ["RETROGRADE_CACHE"]):
        raise OSError(30, "Read-only file system")
sys.addaudithook(refuse)
"""


def run(folder, first=""):
    environment = os.environ | {"RETROGRADE_CACHE": str(folder)}
    command = [sys.executable, "-c", first + SCRIPT]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    return done.returncode, done.stdout + done.stderr


def test_threads_compile_and_call_one_gradient_at_once(device, tmp_path, monkeypatch):
    monkeypatch.setenv("RETROGRADE_CACHE", str(tmp_path))
    gradient, start = rg.gradient(rg.compile(SOURCE).cube), threading.Barrier(8)

    def work(number):
        dtype, threads = (torch.float32, torch.float64)[number % 2], (32, 48)[number // 4]
        x = torch.arange(threads, dtype=dtype, device=device) / 8
        y, d_y, d_x = torch.zeros(3, threads, dtype=dtype, device=device)
        d_scale = x.new_zeros(1)
        start.wait()
        for _ in range(50):
            gradient.execute_kernel(1, threads, y, x, float(number), d_y.fill_(1), d_x, d_scale)
            d_x += gradient.pullback(1, threads, y, x, float(number), seeds={"y": torch.ones_like(x)})["x"]
        torch.testing.assert_close(d_x, 300 * number * x**2)

    usual = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(work, range(8)))
    finally:
        sys.setswitchinterval(usual)


def test_processes_fill_one_cache_at_once_and_mend_it(tmp_path):
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(run, [tmp_path] * 3)) == [(0, RIGHT)] * 3
    entries = sorted(tmp_path.iterdir())
    assert not [path for path in entries if path.name.startswith("partial")]
    for path in entries[::2]:
        path.write_bytes(path.read_bytes()[:-7])
    assert run(tmp_path, READ_ONLY) == (0, RIGHT)
    assert run(tmp_path) == (0, RIGHT)
    assert sorted(tmp_path.iterdir()) == entries
    assert run(tmp_path, "import sys; sys.modules['retrograde.compiler'] = None") == (0, RIGHT)


def test_a_full_disk_and_a_process_killed_as_it_writes(tmp_path):
    assert run(tmp_path, WITH_LITTLE_ROOM.format(action="SIG_IGN")) == (0, RIGHT)
    assert not list(tmp_path.iterdir())
    assert run(tmp_path, WITH_LITTLE_ROOM.format(action="SIG_DFL"))[0] == -signal.SIGXFSZ
    assert [path.stat().st_size for path in tmp_path.iterdir()] == [20]
    assert run(tmp_path) == (0, RIGHT)


ODD_TEXT = "$(touch marker) `touch marker`; touch marker */ ' %s {0}"


def test_odd_paths_and_defines_are_only_data(tmp_path, monkeypatch, capfd):
    folder = tmp_path / ODD_TEXT.replace("/", "")
    folder.mkdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RETROGRADE_CACHE", str(folder / "cache"))
    monkeypatch.setattr("tempfile.tempdir", str(folder))
    (folder / "factor.h").write_text("#define FACTOR 3")
    path = folder / 'line\n#error "quoted".cu'
    path.write_text(r"""#include <factor.h>
        __global__ void k(float* y, const float* x) { *y = FACTOR * *x; printf("%s\n", TEXT); }""")
    text = ODD_TEXT + '"); } \\'
    literal = '"' + text.replace("\\", "\\\\").replace('"', '\\"') + '"'
    kernel, (y, x) = rg.load(path, include_dirs=[folder], defines={"TEXT": literal}).k, torch.ones(2, 1)
    kernel.launch(1, 1, y, x, check=True)
    assert rg.gradient(kernel).pullback(1, 1, y, x, seeds={"y": x})["x"] == y == 3
    ctypes.CDLL(None).fflush(None)
    assert capfd.readouterr().out == text + "\n"
    assert "\n#error" not in rg.gradient(kernel).source
    assert not list(tmp_path.rglob("marker"))


@pytest.mark.parametrize(
    "argument", ["float>; } int extra() { (void)&cube<float", "float\n#error\n", "float /*", ODD_TEXT]
)
def test_a_name_cannot_add_code(argument):
    with pytest.raises(rg.Error):
        rg.gradient(rg.compile(SOURCE)[f"cube<{argument}>"])
