"""Ctrl-C and forks. Each test has a process of its own."""

import subprocess
import sys
import textwrap

SPINNING = '''
import os, signal, threading, time
import numpy as np, retrograde as rg

signal.signal(signal.SIGINT, signal.default_int_handler)
module = rg.compile("""
__global__ void alone(double* y, long long n) {
  atomicAdd(y, 1);
  double a = 1;
  for (long long j = 0; j < n * blockIdx.x; j++) a = sin(a);
  y[1 + blockIdx.x] = a;
}
__global__ void together(double* y, long long n) {
  atomicAdd(y, 1);
  for (long long j = 0; j < n; j++) { __syncthreads(); atomicAdd(y + 1, 1); }
}
__global__ void waits(volatile double* y) { y[0] = 1; while (!y[1]) {} y[2] = 7; }
void host(double* y, long long n) {
  void* p = malloc(8);
  long long u = y[0] = 1;
  for (long long j = 0; j < n; j++) u = u * u % 1000003 + j;
  y[1] = u;
  free(p);
}""")

def press_once_started():
    y = np.zeros(8)
    def press():
        while not y[0]:
            time.sleep(0.01)
        os.kill(os.getpid(), signal.SIGINT)
        time.sleep(0.1)
        y[1] = 1
    threading.Thread(target=press).start()
    return y
'''


def output_of(*parts):
    program = "\n".join(map(textwrap.dedent, parts))
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=200, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


def test_ctrl_c_stops_a_run_and_the_next_one_works():
    program = """
    for run in (
        lambda y, n: module.alone.launch(4, 1, y, n),
        lambda y, n: module.together.launch(4, 32, y, n),
        lambda y, n: module.together.launch(2, 32, y, n, check=True),
        lambda y, n: module.host(y, n, device="cpu"),
    ):
        try:
            run(press_once_started(), 1 << 50)
        except KeyboardInterrupt:
            run(y := np.zeros(8), 3)
            print(int(y[0]))
    """
    assert output_of(SPINNING, program) == ["4", "128", "64", "1"]


def test_a_launch_finishes_under_a_handler_of_the_users():
    program = """
    signal.signal(signal.SIGINT, lambda *_: print("handled"))
    module.waits.launch(1, 1, y := press_once_started())
    print(int(y[2]))
    """
    assert output_of(SPINNING, program) == ["handled", "7"]


def test_children_that_are_forked_while_threads_compile_can_compile():
    program = """
    import gc, itertools, os, sys, tempfile, threading
    os.environ["RETROGRADE_CACHE"] = (folder := tempfile.TemporaryDirectory()).name
    import retrograde as rg

    module = rg.compile("template <int N> __global__ void k(float* y) {" + "*y = *y * *y + N;" * 20 + "}")
    numbers, usual, started, done = itertools.count(), sys.getrecursionlimit(), threading.Event(), threading.Event()

    def keep_compiling():
        while not done.is_set():
            rg.gradient(module[f"k<{next(numbers)}>"]).source
            started.set()

    threads = [threading.Thread(target=keep_compiling) for _ in range(2)]
    for thread in threads:
        thread.start()
    for _ in range(3):
        started.clear(), started.wait()
        if not (child := os.fork()):
            as_found = gc.isenabled() and sys.getrecursionlimit() == usual
            os._exit(0 if rg.gradient(module[f"k<{-os.getpid()}>"]).source and as_found else 1)
        print(os.waitpid(child, 0)[1])
    done.set()
    for thread in threads:
        thread.join()
    """
    assert output_of(program) == ["0"] * 3
