"""A stand-in for $CXX that builds the CPU's kernels without optimising and with the header compiled once."""

import importlib.util
import os
import shlex
from pathlib import Path

# Only kernels are linked with -nodefaultlibs. A precompiled header serves only under the flags it was made with.
_SCRIPT = """#!/bin/sh
case "$*" in *-nodefaultlibs*) ;; *) exec g++ "$@" ;; esac
if [ ! -e {header} ]; then
  for word; do case "$word" in -std=* | -f* | -m* | -U*) flags="$flags $word" ;; esac; done
  g++ $flags -w -x c++-header {source} -o {header}.$$ && mv {header}.$$ {header}
fi
exec g++ -I {folder} "$@" -O0 -nostartfiles
"""


def quick_compiler(folder):
    """Writes it into `folder`, and gives the value for $CXX."""
    script = Path(folder, "quick-g++")
    include = Path(importlib.util.find_spec("retrograde").origin).with_name("include")
    paths = {"folder": folder, "header": Path(folder, "retrograde.cuh.gch"), "source": include / "retrograde.cuh"}
    script.write_text(_SCRIPT.format_map({name: shlex.quote(os.fspath(path)) for name, path in paths.items()}))
    script.chmod(0o700)
    return shlex.quote(str(script))
