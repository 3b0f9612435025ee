"""C++ text to a loaded library, through the system's compiler."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import shlex
import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence

from retrograde.errors import Error
from retrograde.notices import ticking
from retrograde.runtime.cache import cached
from retrograde.runtime.device import INCLUDE

_LARGEST_FRAME = 576 << 10  # a GPU's limit of 512 KiB and a margin; a fibre's stack holds this
_FLAGS = (
    *("-std=c++17", "-shared", "-fPIC", "-pipe", "-fvisibility=hidden", "-U_FORTIFY_SOURCE"),
    *("-fno-exceptions", "-fno-rtti", "-fno-stack-protector", "-fno-math-errno"),
    *("-ffp-contract=off", "-fno-strict-aliasing", "-fwrapv"),  # these give the text the meaning it has on a GPU
    "-fno-tree-slp-vectorize",  # with it, GCC 12 takes a pair of doubles to float and back without rounding them
    f"-Wframe-larger-than={_LARGEST_FRAME}",
)
# Linking the C++ library takes longer than compiling a small kernel.
C_LIBRARY_ONLY = ("-nodefaultlibs", "-lm", "-lc", "-lgcc") if sys.platform == "linux" else ()


def compiler() -> list[str]:
    """The command that runs the compiler: $CXX, or the first usual one on the PATH."""
    chosen = os.environ.get("CXX", "").strip()
    try:
        choices = [shlex.split(chosen)] if chosen else [["c++"], ["g++"], ["clang++"]]
    except ValueError as error:
        raise Error(f"cannot read the command in CXX, {chosen!r}: {error}") from None
    for name, *options in choices:
        if path := shutil.which(name):
            return [path, *options]
    raise Error(
        f"running on the CPU needs a C++ compiler, and {f'CXX={chosen} is not one' if chosen else 'none was found'}. "
        "Install g++ or clang++ (apt install g++), or set CXX to one"
    )


@functools.cache
def _processor_flags() -> tuple[str, ...]:
    """Without the instruction, which not every x86-64 has, each `fma` is a slow library call."""
    try:
        with open("/proc/cpuinfo") as file:
            features = next((line.split() for line in file if line.startswith("flags")), [])
    except OSError:
        features = []
    return ("-mfma", "-mprefer-vector-width=128") if "fma" in features else ()


def load_library(name: str, text: str, flags: Sequence[str]) -> ctypes.CDLL:
    """Compile `text`, or fetch it from the cache, and load it. `name` is for errors."""
    with loading(name), tempfile.NamedTemporaryFile(prefix=f"retrograde-{os.urandom(8).hex()}", suffix=".so") as file:
        file.write(library_image(name, text, flags))
        file.flush()
        return ctypes.CDLL(file.name)


def library_image(name: str, text: str, flags: Sequence[str]) -> bytes:
    command = [*compiler(), *_FLAGS, *_processor_flags()]
    status = os.stat(command[0])
    identity = (command, flags, status.st_size, status.st_mtime_ns, os.uname().machine)
    return cached(("cpu", text, identity), lambda: _compile(name, text, command, flags))


@contextlib.contextmanager
def loading(name: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Error(
            f"cannot build and load {name} for the CPU: {error}. "
            "Check CXX, and that TMPDIR names a folder with free space from which programs may run"
        ) from None


def _compile(name: str, text: str, command: list[str], flags: Sequence[str]) -> bytes:
    import subprocess

    with tempfile.TemporaryDirectory(prefix="retrograde-") as folder:
        output = os.path.join(folder, "library.so")
        full = [*command, "-I", INCLUDE, "-x", "c++", "-", "-o", output, *flags]
        with ticking(f"compiling {name} for the CPU"):
            done = subprocess.run(full, input=text.encode(), capture_output=True, check=False)
        log = done.stderr.decode(errors="replace")
        if done.returncode:
            raise Error(f"{command[0]} could not compile {name}:\n{log[:4000]}")
        if "-Wframe-larger-than" in log:
            raise Error(f"{name} has more than 512 KiB of local arrays in each thread, which is more than CUDA allows")
        with open(output, "rb") as file:
            return file.read()
