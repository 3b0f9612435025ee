"""The `retrograde` command. It exits with 0 on success, 1 on an error, and 2 on a bad command line."""

from __future__ import annotations

import argparse
import os
import re
import sys
import warnings
from collections.abc import Sequence

from retrograde.cli import doctor, emitting, inspecting, nvcc
from retrograde.errors import Error
from retrograde.runtime import cache

_BOLD, _RED, _GREEN = "1", "1;31", "1;32"


def _extents(text: str) -> tuple[int, ...]:
    if not re.fullmatch(r"\d+(,\d+){0,2}", text):
        raise argparse.ArgumentTypeError(f"needs up to three integers, such as 16,16, got '{text}'")
    return tuple(map(int, text.split(",")))


def _show_cache(options: argparse.Namespace) -> int:
    if options.clear:
        cache.shrink(0)
    sizes = [size for _, size, _ in cache.entries()]
    print(f"{cache.folder()}: {len(sizes)} entries, {sum(sizes) / 2**20:.1f} of {cache.SIZE_LIMIT >> 20} MiB")
    if options.clear and sizes:
        raise Error("some entries could not be deleted: check the folder's permissions")
    return 0


class _ShowVersion(argparse.Action):
    """Looking it up is too slow to do for every command."""

    def __call__(self, parser: argparse.ArgumentParser, *_: object) -> None:
        from importlib import metadata

        print(f"retrograde {metadata.version('retrograde')}")
        parser.exit()


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="retrograde", description="Gradient kernels from unmodified CUDA C++.")
    parser.add_argument("--version", action=_ShowVersion, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    source = argparse.ArgumentParser(add_help=False)
    source.add_argument("file", help="a CUDA source file")
    source.add_argument(
        "-I", dest="include_dirs", action="append", default=[], metavar="DIR", help="search for headers"
    )
    source.add_argument(
        "-D", dest="defines", action="append", default=[], metavar="NAME[=VALUE]", help="define a macro"
    )
    source.add_argument("--fast-math", action="store_true", help="as nvcc's --use_fast_math")

    launch = argparse.ArgumentParser(add_help=False)
    launch.add_argument("--shared-mem", type=int, default=0, metavar="BYTES")
    launch.add_argument("--deterministic", action="store_true", help="give the same bits on every run")
    launch.add_argument(
        "--with",
        dest="values",
        nargs="+",
        action="extend",
        default=[],
        metavar="NAME=VALUE",
        help="a scalar's value, an array's length (0 for a null pointer), or an accessor's shape, as in x=64,128",
    )

    command = commands.add_parser("list", parents=[source], help="show a file's kernels, functions and variables")
    command.set_defaults(run=inspecting.list_functions)

    command = commands.add_parser(
        "explain", parents=[source, launch], help="show a launch's gradient code, and why it is so"
    )
    command.add_argument("kernel", help="its name, with template arguments if it has any")
    command.add_argument("--names", help="the outputs and inputs to differentiate, such as y,x (default: all)")
    command.add_argument("--grid", type=_extents, required=True, metavar="X[,Y[,Z]]")
    command.add_argument("--block", type=_extents, required=True, metavar="X[,Y[,Z]]")
    command.set_defaults(run=inspecting.explain)

    command = commands.add_parser("emit", parents=[source, launch], help="write a gradient as a header for C++")
    command.add_argument("function", help="its name, with template arguments if it has any")
    command.add_argument("--wrt", metavar="NAMES", help="the outputs and inputs to differentiate (default: all)")
    command.add_argument("-o", dest="output", metavar="HEADER", help="where to write it (default: standard output)")
    command.add_argument("--depfile", metavar="FILE", help="write the sources that it depends on, for make or ninja")
    command.add_argument("--forward", action="store_true", help="write forward mode instead of the gradient")
    command.add_argument("--namespace", help="(default: the function's name and _grad, or _tangent)")
    command.add_argument("--scratch-limit", type=int, metavar="BYTES")
    command.add_argument("--grid", type=_extents, metavar="X[,Y[,Z]]", help="a typical grid, to tune for")
    command.add_argument(
        "--block",
        dest="blocks",
        type=_extents,
        action="append",
        default=[],
        metavar="X[,Y[,Z]]",
        help="a block to tune for; may be given several times",
    )
    command.set_defaults(run=emitting.emit)

    commands.add_parser("nvcc", help="run nvcc on a program that is written for Clad; takes nvcc's arguments")

    command = commands.add_parser("doctor", help="show what is installed, what is missing, and how to get it")
    command.set_defaults(run=doctor.examine)

    command = commands.add_parser("cache", help="show the disk cache's place and size")
    command.add_argument("--clear", action="store_true", help="delete its entries")
    command.set_defaults(run=_show_cache)
    return parser


def _report(error: Error) -> None:
    def paint(style: str, text: str) -> str:
        return f"\x1b[{style}m{text}\x1b[0m" if sys.stderr.isatty() and not os.environ.get("NO_COLOR") else text

    first, *rest = str(error).split("\n")
    lines = [paint(_GREEN, line) if line.strip() == "^" else line for line in rest]
    print(f"{paint(_RED, 'error:')} {paint(_BOLD, first)}", *lines, sep="\n", file=sys.stderr)


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: print(f"warning: {message}", file=sys.stderr)
            if arguments and arguments[0] == "nvcc":
                return nvcc.build(arguments[1:])
            options = _parser().parse_args(arguments)
            status: int = options.run(options)
        sys.stdout.flush()
    except Error as error:
        _report(error)
        return 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as under `| head`; Python would complain again when it flushes at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return status
