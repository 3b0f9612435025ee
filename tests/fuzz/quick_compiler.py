"""A stand-in for $CXX that builds the CPU's kernels without optimising and with the header compiled once."""

import importlib.util
import os
import shlex
import subprocess
from pathlib import Path

# Only kernels are linked with -nodefaultlibs. A precompiled header serves only under the flags it was made with.
# `ld` alone takes a fifth of the time that it does under g++, and the process already holds the C library.
# A wide access that is not aligned traps, as on a GPU.
_SCRIPT = """#!/bin/sh
case "$*" in *-nodefaultlibs*) ;; *) exec g++ "$@" ;; esac
flags="-fsanitize=alignment -fsanitize-undefined-trap-on-error"
for word; do
  case "$word" in -std=* | -f* | -m* | -U*) flags="$flags $word" ;; *.so) output=$word ;; esac
done
if [ ! -e {header} ]; then
  g++ $flags -w -x c++-header {source} -o {header}.$$ && mv {header}.$$ {header}
fi
g++ $flags -w -pipe -I {folder} -I {include} -c -x c++ - -o "$output.o" &&
  exec ld -shared "$output.o" {libgcc} -o "$output"
"""


def quick_compiler(folder):
    """Writes it into `folder`, and gives the value for $CXX."""
    script = Path(folder, "quick-g++")
    include = Path(importlib.util.find_spec("retrograde").origin).with_name("csrc")
    paths = {
        "folder": folder,
        "include": include,
        "header": Path(folder, "retrograde.cuh.gch"),
        "source": include / "retrograde.cuh",
        "libgcc": subprocess.check_output(["g++", "-print-libgcc-file-name"], text=True).strip(),
    }
    script.write_text(_SCRIPT.format_map({name: shlex.quote(os.fspath(path)) for name, path in paths.items()}))
    script.chmod(0o700)
    return shlex.quote(str(script))
