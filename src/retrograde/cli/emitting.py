"""`retrograde emit`: a gradient as a header, and the depfile that says when to write it again."""

from __future__ import annotations

import argparse
import os
import re
import sys
from collections.abc import Iterable

from retrograde.api.module import library_of, target_of
from retrograde.cli.inspecting import load_file, numbers_of
from retrograde.compiler.codegen.names import identifier
from retrograde.dispatch.adjoints import parse_names
from retrograde.errors import ArgumentError, Error
from retrograde.frontend.source_file import read_source

_NAMESPACE = re.compile(r"[A-Za-z_]\w*(::[A-Za-z_]\w*)*", re.ASCII)


def emit(options: argparse.Namespace) -> int:
    from retrograde.aot.header import header
    from retrograde.aot.pasting import macros_in
    from retrograde.aot.plans import Options
    from retrograde.aot.samples import Hints

    module = load_file(options)
    source, target = library_of(module).source, target_of(module[options.function], "emit")
    if target.fixed is None:
        raise Error(f"{options.function} is a template or is overloaded: name one, as in '{options.function}<float>'")
    if target.kind == "device":
        raise Error(f"{options.function} is a __device__ function: export the gradient of a kernel that calls it")
    namespace = (
        options.namespace or f"{identifier(target.fixed.signature.name)}_{'tangent' if options.forward else 'grad'}"
    )
    if not _NAMESPACE.fullmatch(namespace):
        raise ArgumentError(f"--namespace needs a C++ name, got '{namespace}'")
    if options.scratch_limit is not None and not 0 <= options.scratch_limit < 1 << 62:
        raise ArgumentError(f"--scratch-limit needs a count of bytes, got {options.scratch_limit}")
    if options.depfile and not options.output:
        raise ArgumentError("--depfile needs -o, to name the header in it")
    inputs = [source.path, *source.ask(lambda unit: unit.dependencies)]
    for path in filter(None, (options.output, options.depfile)):
        if os.path.realpath(path) in map(os.path.realpath, inputs):
            raise ArgumentError(f"{path} is one of the sources, so it will not be overwritten")

    hints = Hints(tuple(options.blocks), options.grid, options.shared_mem, numbers_of(options.values))
    limit = -1 if options.scratch_limit is None else options.scratch_limit
    names = parse_names(options.wrt, target.name, target.parameter_names)
    macros = macros_in(map(read_source, inputs)) | source.defines.keys()
    text = header(
        target.fixed, names, namespace, Options(hints, options.deterministic, limit), macros, forward=options.forward
    )
    if options.depfile:
        _write(options.depfile, _rule(options.output, inputs))
    if options.output:
        _write(options.output, text)
    else:
        sys.stdout.write(text)
    return 0


def _rule(target: str, sources: Iterable[str]) -> str:
    def escaped(path: str) -> str:
        return re.sub(r"[ #]", r"\\\g<0>", path).replace("$", "$$")

    return " \\\n  ".join([f"{escaped(target)}:", *map(escaped, sources)]) + "\n"


def _write(path: str, text: str) -> None:
    try:
        with open(path, "w", encoding="utf-8", errors="surrogateescape") as file:
            file.write(text)
    except OSError as error:
        raise Error(f"cannot write {path}: {error.strerror}") from None
