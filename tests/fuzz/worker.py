"""Checks cases in a process of its own, as a wrong kernel may crash or never end."""

import contextlib
import ctypes
import faulthandler
import importlib
import multiprocessing
import os
import sys

from fuzz.verdicts import Verdict

PATIENCE = 240  # seconds for one case
_M_PERTURB = -6
_CASES = 200  # for one process, which keeps each library that it loads


def seed_range(text):
    first, _, end = text.partition(":")
    return range(int(first), int(end or int(first) + 1))


def _serve(connection, judge, environment, prepare, patience):
    os.environ.update(environment)
    if sys.platform == "linux":
        ctypes.CDLL(None).mallopt(_M_PERTURB, 190)  # fresh memory then holds large numbers, not zeros
    if prepare:
        prepare()
    check = importlib.import_module(judge).check
    connection.send("ready")
    with contextlib.suppress(EOFError, ConnectionError):  # the hunt has ended
        while True:
            arguments = connection.recv()
            faulthandler.dump_traceback_later(patience - 1)  # shows where a hang is
            connection.send(check(*arguments))
            faulthandler.cancel_dump_traceback_later()


class Worker:
    """Each new process takes on `environment`, calls `prepare`, and then imports `check` from the module `judge`."""

    def __init__(self, judge="fuzz.check", environment=(), prepare=None, patience=PATIENCE):
        self.setup, self.patience, self.process = (judge, environment, prepare, patience), patience, None

    def start(self):
        context = multiprocessing.get_context("spawn")
        self.connection, theirs = context.Pipe()
        self.process, self.served = context.Process(target=_serve, args=(theirs, *self.setup), daemon=True), 0
        self.process.start()
        theirs.close()
        self.connection.recv()

    def check(self, *arguments):
        if self.process is None:
            self.start()
        self.connection.send(arguments)
        try:
            verdict = self.connection.recv() if self.connection.poll(self.patience) else Verdict("hang")
        except (EOFError, ConnectionError):
            self.process.join()
            verdict = Verdict("crash", f"exit status {self.process.exitcode}")
        self.served += 1
        # An error may have spoilt a GPU context.
        if verdict.kind in ("hang", "crash", "error") or self.served == _CASES:
            self.close()
        return verdict

    def close(self):
        if self.process is not None:
            self.process.kill()
            self.process.join()
            self.process = None

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.close()
