"""Runs clang on the sources, and maps its places back to the user's lines."""

from __future__ import annotations

import os
import re
import weakref
from collections.abc import Mapping
from ctypes import byref, c_size_t, c_void_p, string_at
from functools import cached_property, partial
from typing import Any, NamedTuple

from retrograde.errors import SourceError, Span
from retrograde.frontend import headers
from retrograde.frontend.depth import on_large_stack
from retrograde.frontend.kinds import Kind
from retrograde.frontend.libclang import CXUnsavedFile, InclusionVisitor, clang, native_folder, pointers_to, text_of
from retrograde.frontend.tree import Node, Position, Tree, position

MAX_BRACKET_DEPTH = 1024

_FLAGS = (
    "-x cuda --cuda-device-only --cuda-gpu-arch=sm_90 -nocudainc -nocudalib --cuda-path=/nonexistent -nostdinc "
    "--target=x86_64-unknown-linux-gnu -ffreestanding -ferror-limit=0 -fno-spell-checking -w -fdeclspec "
    "-Wno-c++11-narrowing -Wno-register -Wno-invalid-constexpr -Wno-missing-template-arg-list-after-template-kw "
    f"-Wno-reserved-user-defined-literal -fbracket-depth={MAX_BRACKET_DEPTH} -Xclang -fcuda-allow-variadic-functions "
    "-D_LIBCPP_REMOVE_TRANSITIVE_INCLUDES"
)
_NEEDS_CXX20 = (r"concept\s+\w+\s*=", r"consteval\s", r"requires\s*(?:\(|std::)", r"<(?:concepts|numbers|bit)>")
_OWN_INT64 = r"long\s+long(?:\s+int)?\s+u?int64_t\s*;"  # as in code for NVRTC, which has no <stdint.h>
# nvcc only warns of these, and they leave the tree whole.
_HARMLESS = re.compile(r"to follow '#pragma (no)?unroll|cannot jump from (switch|this goto) statement")
_KEEP_GOING = 0x200
_ERROR = 3
_HEADER = re.compile(rb"\w+(?:[\s\\]|constexpr|/\*.*?\*/|//.*\n)*\(")
_TOKEN = re.compile(rb"""//[^\n]*|/\*.*?\*/|\\\n|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])'|\w+|\S""", re.DOTALL)


class Diagnostic(NamedTuple):
    position: Position
    message: str
    notes: tuple[Diagnostic, ...] = ()


class _File:
    def __init__(self, unit: c_void_p, handle: int) -> None:
        self.path = text_of(clang.getFileName(handle))
        self.is_ours = self.path.startswith((str(headers.FOLDER), str(native_folder())))
        self._unit, self._handle = unit, handle

    @cached_property
    def data(self) -> bytes:
        size = c_size_t()
        start = clang.getFileContents(self._unit, self._handle, byref(size))
        return string_at(start, size.value) if start else b""

    @cached_property
    def lines(self) -> list[str]:
        return self.data.decode(errors="replace").split("\n")


class Parse:
    """One run of clang. `probes` is C++ that follows the user's text, to make clang instantiate templates."""

    def __init__(
        self, sources: headers.Sources, defines: Mapping[str, str], probes: str = "", records_macros: bool = False
    ) -> None:
        self.sources = sources
        index, unit = clang.createIndex(0, 0), c_void_p()
        weakref.finalize(self, _dispose, index, unit).atexit = False
        texts = sources.shielded(defines) | sources.texts
        texts |= {sources.path: f"{sources.texts[sources.path]}\n\n{probes}"}
        encoded = [(os.fsencode(path), text.encode(errors="replace")) for path, text in texts.items()]
        files = (CXUnsavedFile * len(encoded))(*(CXUnsavedFile(path, data, len(data)) for path, data in encoded))
        flags = [os.fsencode(flag) for flag in _flags(sources, defines)]
        path = os.fsencode(sources.path)
        options = _KEEP_GOING | records_macros
        arguments = (index, path, pointers_to(flags), len(flags), files, len(files), options, byref(unit))
        parse = partial(clang.parseTranslationUnit2, *arguments)
        if on_large_stack(parse) if sources.is_deep else parse():
            raise SourceError(Span(sources.path, 1, 1), "clang could not parse this file")
        self.tree = Tree(unit)
        self.last_line = sources.texts[sources.path].count("\n") + 1
        self._files: dict[int, _File] = {}
        self._spans: dict[Node, Span | None] = {}
        self.errors = [error for at in range(clang.getNumDiagnostics(unit)) if (error := self._error(at))]

    def _error(self, at: int) -> Diagnostic | None:
        handle = clang.getDiagnostic(self.tree.handle, at)
        error = _diagnostic(handle) if clang.getDiagnosticSeverity(handle) >= _ERROR else None
        clang.disposeDiagnostic(handle)
        return None if error and _HARMLESS.search(error.message) else error

    def _file(self, handle: int) -> _File:
        return self._files.get(handle) or self._files.setdefault(handle, _File(self.tree.handle, handle))

    def is_ours(self, node: Node) -> bool:
        """Whether it comes from our own headers, clang's or libc++'s."""
        return not node.position.file or self._file(node.position.file).is_ours

    def is_probe(self, place: Position) -> bool:
        return bool(place.file) and self._file(place.file).path == self.sources.path and place.line > self.last_line

    def span(self, node: Node) -> Span | None:
        if node not in self._spans:
            self._spans[node] = self.span_at(node.position)
        return self._spans[node]

    def span_at(self, place: Position) -> Span | None:
        """None outside the user's files."""
        if not place.file or self._file(place.file).is_ours:
            return None
        file = self._file(place.file)
        line = self.last_line if self.is_probe(place) else place.line
        text, column = file.lines[line - 1], place.column
        if not text.isascii():
            column = len(text.encode()[: column - 1].decode(errors="ignore")) + 1
        return Span(file.path, line, column, text)

    def text(self, node: Node) -> str:
        start, end = node.extent
        return self._file(start.file).data[start.offset : end.offset].decode(errors="replace") if start.file else ""

    def holds(self, declaration: Node, place: Position) -> bool:
        """Whether `place` lies in a declaration. Its extent leaves out an initialiser that clang has dropped."""
        start, end = declaration.extent
        if place.file != start.file or place.offset < start.offset:
            return False
        if declaration.kind in (Kind.VARIABLE, Kind.TYPEDEF, Kind.ALIAS) and end.file:
            return b";" not in self._file(end.file).data[end.offset : place.offset]
        return place.offset <= end.offset

    def rest_of_line(self, node: Node) -> str:
        """The text from where a node was written, be that in a macro."""
        start = position(node.location, spelled=True)
        return self._file(start.file).lines[start.line - 1][start.column - 1 :] if start.file else ""

    def clauses(self, statement: Node) -> list[bool]:
        """For each clause in the parentheses after `for`, `if` or `switch`, whether it is there."""
        start = position(statement.location, spelled=True)
        data = self._file(start.file).data if start.file else b""
        if not _HEADER.match(data, start.offset):
            return []  # a macro holds only the keyword
        present, depth = [False], 0
        for match in _TOKEN.finditer(data, start.offset):
            token = match[0]
            depth -= token in b")]}"
            if token == b")" and depth == 0:
                break
            if token == b";" and depth == 1:
                present.append(False)
            elif depth and not token.startswith((b"//", b"/*", b"\\")):
                present[-1] = True
            depth += token in b"([{"
        return present

    def skipped_lines(self) -> list[range]:
        """The main file's lines under a false `#if`. Known only if the parse records macros."""
        found = clang.getSkippedRanges(self.tree.handle, self.tree.root.extent[1].file)
        extents = found.contents.ranges[: found.contents.count]
        lines = [range(position(clang.getRangeStart(e)).line, position(clang.getRangeEnd(e)).line) for e in extents]
        clang.disposeSourceRangeList(found)
        return lines

    @cached_property
    def inclusions(self) -> dict[int, list[Position]]:
        """For each file, every `#include` through which it came in."""
        found: dict[int, list[Position]] = {}

        def note(file: int, stack: Any, depth: int, _: None) -> None:
            found.setdefault(file, []).extend(map(position, stack[:depth]))

        clang.getInclusions(self.tree.handle, InclusionVisitor(note), None)
        return found

    def user_headers(self) -> list[str]:
        files = [self._file(handle) for handle in self.inclusions]
        return [os.path.abspath(file.path) for file in files if not file.is_ours and file.path != self.sources.path]


def _flags(sources: headers.Sources, defines: Mapping[str, str]) -> list[str]:
    flags = [*_FLAGS.split(), "-std=c++20" if sources.mention(*_NEEDS_CXX20) else "-std=c++17"]
    if sources.mention(_OWN_INT64):
        flags.append("-DRG_INT64=long long")
    flags += [f"-I{folder}" for folder in (headers.TOOLKIT, *sources.include_dirs)]
    for folder in (headers.FOLDER, headers.STANDARD, native_folder() / "libcxx", native_folder() / "resource/include"):
        flags += ["-isystem", str(folder)]
    return [*flags, "-include", str(headers.FIRST), *(f"-D{name}={value}" for name, value in defines.items())]


def _diagnostic(handle: int) -> Diagnostic:
    notes = clang.getChildDiagnostics(handle)
    count = clang.getNumDiagnosticsInSet(notes) if notes else 0
    return Diagnostic(
        position(clang.getDiagnosticLocation(handle)),
        text_of(clang.getDiagnosticSpelling(handle)),
        tuple(_diagnostic(clang.getDiagnosticInSet(notes, at)) for at in range(count)),
    )


def _dispose(index: int, unit: c_void_p) -> None:
    clang.disposeTranslationUnit(unit)
    clang.disposeIndex(index)
