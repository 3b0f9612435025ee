"""Shows that the hunt can fail: `python -m fuzz.planted` spoils one pass at a time, and hunts until it notices."""

import argparse
import functools
import importlib
import importlib.machinery
import sys
import tempfile

from fuzz.faults import FAULTS, faults_in
from fuzz.generator import generate
from fuzz.quick_compiler import quick_compiler
from fuzz.worker import Worker


def plant(fault):
    """Changes the module's text as it is imported, so this must come first in a process."""
    loader, name = importlib.machinery.SourceFileLoader, f"retrograde.{fault.module}"
    get_code = loader.get_code

    def spoilt(self, fullname):
        if fullname != name:
            return get_code(self, fullname)
        return compile(self.get_source(name).replace(fault.right, fault.wrong), self.path, "exec")

    assert name not in sys.modules
    loader.get_code = spoilt
    assert fault.right in importlib.import_module(name).__loader__.get_source(name), f"{name} has changed"


def hunt(fault, seeds, environment, word=""):
    """The first seed that goes wrong with the fault, and is right or refused without it, and how."""
    from fuzz.check import drawn_trials, trials_of  # not before a worker has planted its fault

    spoilt = Worker(environment=environment, prepare=functools.partial(plant, fault))
    with spoilt, Worker(environment=environment) as sound:
        for case in (case for case in map(generate, seeds) if word in case.source):
            trials = [*drawn_trials(case.seed, 3), *trials_of(case.seed, brief=True)]
            # The comment keeps what the two compile apart in the cache.
            verdict = spoilt.check(case._replace(helpers=f"// spoilt: {fault.what}\n{case.helpers}"), trials)
            if verdict.is_fault and sound.check(case, verdict.trial and [verdict.trial]).kind in ("right", "refused"):
                return case.seed, verdict.kind
    return None


def main():
    parser = argparse.ArgumentParser(prog="python -m fuzz.planted", description=__doc__)
    modules = [*dict.fromkeys(fault.module for fault in FAULTS)]
    parser.add_argument("modules", nargs="*", default=modules, help=f"some of {', '.join(modules)}")
    parser.add_argument("--most", default=300, type=int, help="kernels to try for each fault")
    parser.add_argument("--with", dest="word", default="", help="only kernels whose source has this, such as packet")
    options, missed = parser.parse_args(), 0
    with tempfile.TemporaryDirectory(prefix="retrograde-fuzz-") as folder:
        environment = {"RETROGRADE_CACHE": folder, "CXX": quick_compiler(folder)}
        for fault in (fault for module in options.modules for fault in faults_in(module)):
            found = hunt(fault, range(fault.first, fault.first + options.most), environment, options.word)
            print(f"{fault.module}: {fault.what}:", "seed {}, {}".format(*found) if found else "MISSED", flush=True)
            missed += not found
    return int(missed > 0)


if __name__ == "__main__":
    sys.exit(main())
