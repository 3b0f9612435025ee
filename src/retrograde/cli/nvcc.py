"""`retrograde nvcc`: runs nvcc, with the gradients that each source asks of Clad generated after it."""

from __future__ import annotations

import functools
import os
import re
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Iterator, Sequence

from retrograde.errors import Error
from retrograde.frontend.architectures import DEFAULT
from retrograde.frontend.environment import Environment, absolute, present_environment
from retrograde.frontend.source_file import read_source
from retrograde.runtime.device import INCLUDE

_SOURCES = (".cu", ".cpp", ".cc", ".cxx")
_LONG = {
    "--include-path": "-I",
    "--system-include": "-isystem",
    "--define-macro": "-D",
    "--undefine-macro": "-U",
    "--pre-include": "-include",
    "--options-file": "-optf",
    "--compiler-options": "-Xcompiler",
    "--output-file": "-o",
    "--output-directory": "-odir",
    "--dependency-output": "-MF",
    "--dependency-target-name": "-MT",
    "--compiler-bindir": "-ccbin",
    "--std": "-std",
}
_ONLY_PREPROCESSING = {
    "-E",
    "--preprocess",
    "-M",
    "--generate-dependencies",
    "-MM",
    "--generate-nonsystem-dependencies",
}
# The options that change nvcc's own macros, besides -ccbin and -std.
_SETS_MACROS = re.compile(
    r"--?(expt-[\w-]+|extended-lambda|use_fast_math|allow-unsupported-compiler|G|device-debug|O\d|dc|device-c"
    r"|rdc=\w+|relocatable-device-code=\w+)"
)
_OLD_STANDARD = re.compile(r"^(--?std=)?c\+\+(?:03|11|14)$")
_MOST_NESTED_FILES = 15  # as nvcc's own limit


def _options(arguments: Sequence[str], depth: int = 0) -> Iterator[tuple[str, str]]:
    """Each option that has a value, by its short name; and each other argument, under an empty name."""
    pending = iter(arguments)
    for argument in pending:
        name, equals, value = argument.partition("=")
        name = _LONG.get(name, name)
        if name in _LONG.values():
            value = value if equals else next(pending, "")
        elif argument[:2] in ("-I", "-D", "-U"):
            name, value = argument[:2], argument[2:]
        else:
            name, value = "", argument
        if name == "-Xcompiler":
            yield from (pair for pair in _options(re.split(r"[,\s]+", value), depth) if pair[0] in ("-I", "-D", "-U"))
        elif name == "-optf" and depth < _MOST_NESTED_FILES:
            for path in value.split(","):
                yield from _options(_words_of(path), depth + 1)
        elif name in ("-I", "-isystem", "-D", "-U", "-include"):
            yield from (
                (name, part.replace("\\,", ",")) for part in re.split(r'(?<!\\),(?=[^"]*(?:"[^"]*"[^"]*)*$)', value)
            )
        else:
            yield name, value


def _words_of(path: str) -> list[str]:
    try:
        return shlex.split(read_source(path))
    except ValueError as error:
        raise Error(f"cannot read the options in {path}: {error}") from None


def _compiler(arguments: list[str]) -> str:
    """It may be the first argument, as when CMake uses this command as a launcher."""
    is_given = arguments and os.path.basename(arguments[0]) == "nvcc"
    name = arguments.pop(0) if is_given else os.environ.get("NVCC") or "nvcc"
    if found := shutil.which(name):
        return found
    raise Error(f"cannot find {name}: install the CUDA toolkit, and put nvcc on the PATH or name it in NVCC")


def _environment(nvcc: str, options: Sequence[tuple[str, str]]) -> Environment:
    command = [nvcc, *(value for name, value in options if not name and _SETS_MACROS.fullmatch(value))]
    command += [f"{name}={value}" for name, value in options if name == "-ccbin" or (name, value) == ("-std", "c++20")]
    return present_environment()._replace(nvcc=tuple(command))


def _architectures(command: Sequence[str]) -> list[int]:
    """What `-arch`, `-gencode` and nvcc's own default come to. If it cannot say, the build itself will fail."""
    try:
        plan = subprocess.run([*command, "--dryrun"], capture_output=True, text=True, errors="replace", check=False)
    except OSError as error:
        raise Error(f"cannot run {command[0]}: {error.strerror}") from None
    found = re.search(r"-D__CUDA_ARCH_LIST__=([\d,]+)", plan.stderr)
    return [int(number) for number in found[1].split(",")] if found else [DEFAULT]


def _with_gradients(source: str, options: Sequence[tuple[str, str]], command: Sequence[str]) -> str | None:
    from retrograde.aot.clad import including, with_gradients

    folders = [absolute(value) for wanted in ("-I", "-isystem") for name, value in options if name == wanted]
    defines: dict[str, str] = {}
    for name, value in options:
        macro, equals, meaning = value.partition("=")
        if name == "-D":
            defines[macro] = meaning if equals else "1"
        elif name == "-U":
            defines.pop(macro, None)
    path = absolute(source)
    text, rest = read_source(source), (folders, defines, path, _environment(command[0], options))
    if first := [value for name, value in options if name == "-include"]:
        text, path = "".join(map(including, [*first, path])), os.path.abspath("<command line>")
    return with_gradients(text, path, *rest, functools.partial(_architectures, command))


def _depfiles(options: Sequence[tuple[str, str]], sources: Sequence[str]) -> list[str]:
    given = dict(options)
    outputs = [given["-o"]] if "-o" in given else map(os.path.basename, sources)
    paths = [given["-MF"]] if "-MF" in given else [f"{os.path.splitext(output)[0]}.d" for output in outputs]
    return [os.path.join(given.get("-odir", ""), path) for path in paths]


def _forget(depfile: str, folder: str) -> None:
    """A depfile must not name the generated files, which are about to go."""
    generated = re.escape(os.fsencode(folder).replace(b" ", b"\\ ")) + rb"/(?:\\ |\S)+"
    if os.path.isfile(depfile):
        with open(depfile, "rb+") as file:
            text = file.read()
            if re.search(generated, text):
                file.seek(0)
                file.write(re.sub(generated, b"", text))
                file.truncate()


def build(given: Sequence[str]) -> int:
    arguments = list(given)
    nvcc = _compiler(arguments)
    before, after = (os.environ.get(name, "").split() for name in ("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS"))
    options = list(_options([*before, *arguments, *after]))
    sources = [value for name, value in options if not name and value.endswith(_SOURCES) and value in arguments]
    sources = [source for source in sources if source[0] != "-" and _ONLY_PREPROCESSING.isdisjoint(arguments)]
    with tempfile.TemporaryDirectory(prefix="retrograde-") as folder:
        for number, source in enumerate(sources):
            if (text := _with_gradients(source, options, [nvcc, *arguments])) is not None:
                # Its name decides the object file's.
                path = os.path.join(folder, str(number), f"{os.path.splitext(os.path.basename(source))[0]}.cu")
                os.mkdir(os.path.dirname(path))
                with open(path, "w", encoding="utf-8", errors="surrogateescape") as file:
                    file.write(text)
                arguments = [path if word == source else _OLD_STANDARD.sub(r"\1c++17", word) for word in arguments]
        try:
            status = subprocess.run([nvcc, f"-I{INCLUDE}", *arguments], check=False).returncode
        except OSError as error:
            raise Error(f"cannot run {nvcc}: {error.strerror}") from None
        for depfile in _depfiles(options, sources):
            _forget(depfile, folder)
    return status if status >= 0 else 128 - status
