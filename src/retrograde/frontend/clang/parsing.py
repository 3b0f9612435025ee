"""Runs clang on the sources, and maps its places back to the user's lines."""

from __future__ import annotations

import os
import re
import weakref
from collections.abc import Iterator
from ctypes import byref, c_char_p, c_size_t, c_void_p, string_at
from functools import cached_property, partial
from typing import Any, NamedTuple

from retrograde.errors import SourceError, Span
from retrograde.frontend.clang import headers
from retrograde.frontend.clang.depth import on_large_stack
from retrograde.frontend.clang.kinds import Kind
from retrograde.frontend.clang.libclang import CXUnsavedFile, InclusionVisitor, clang, native_folder, text_of
from retrograde.frontend.clang.macros import compilers_macros
from retrograde.frontend.clang.tree import Node, Position, Tree, position
from retrograde.frontend.environment import absolute

MAX_BRACKET_DEPTH = 1024

_FLAGS = (
    "-x cuda --cuda-device-only --cuda-gpu-arch=sm_90 -nocudainc -nocudalib --cuda-path=/nonexistent -nostdinc "
    "--target=x86_64-unknown-linux-gnu -ffreestanding -ferror-limit=0 -fno-spell-checking -w -fdeclspec "
    "-Wno-c++11-narrowing -Wno-register -Wno-invalid-constexpr -Wno-missing-template-arg-list-after-template-kw "
    f"-Wno-reserved-user-defined-literal -fbracket-depth={MAX_BRACKET_DEPTH} -Xclang -fcuda-allow-variadic-functions "
    "-D_LIBCPP_REMOVE_TRANSITIVE_INCLUDES -D_LIBCPP_NO_ABI_TAG"
)
_NEEDS_CXX20 = (r"concept\s+\w+\s*=", r"consteval\s", r"requires\s*(?:\(|std::)", r"<(?:concepts|numbers|bit)>")
_FLAGS_BY_MENTION = {
    # It allows an `extern __shared__` that has a size, but takes a launch within a lambda for the device's.
    "-fgpu-rdc": (r"extern\s+__shared__[^;\[]*\[\s*\w",),
    "-DRG_INT64=long long": (r"long\s+long(?:\s+int)?\s+u?int64_t\s*;",),  # as in code for NVRTC, with no <stdint.h>
    "-DRG_ONE_NUMERIC_LIMITS": (r"using\s+namespace\s+(?:::)?cuda::std\s*;",),
    "-DRG_NAMES_ALGORITHMS": ("_element", "transform", "unique", "accumulate", "inner_product", "iota"),
}
# nvcc only warns of these, and they leave the tree whole.
_HARMLESS = re.compile(r"to follow '#pragma (no)?unroll|cannot jump from (switch|this goto) statement")
_NOT_FOUND = re.compile(r"'(.*)' file not found(?!.*with <angled>)")
_OF_THE_PREPROCESSOR = ("Lexical or Preprocessor Issue", "User-Defined Issue")
_KEEP_GOING = 0x200
_ERROR = 3
_HEADER = re.compile(rb"\w+(?:[\s\\]|constexpr|/\*.*?\*/|//.*\n)*\(")
_TOKEN = re.compile(rb"""//[^\n]*|/\*.*?\*/|\\\n|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])'|\w+|\S""", re.DOTALL)


class Diagnostic(NamedTuple):
    position: Position
    message: str
    notes: tuple[Diagnostic, ...] = ()
    category: str = ""


class _File:
    def __init__(self, unit: c_void_p, handle: int, sources: headers.Sources) -> None:
        name = text_of(clang.getFileName(handle))
        self.path = sources.path if name == _main_file(sources) else name
        self.is_ours = self.path.startswith((str(headers.FOLDER), str(native_folder())))
        self.is_ours |= name in sources.redirections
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
        self, sources: headers.Sources, architecture: int | None, probes: str = "", records_macros: bool = False
    ) -> None:
        """`architecture` is the value of `__CUDA_ARCH__`, which host code lacks."""
        self.sources, self.architecture = sources, architecture
        index, unit = clang.createIndex(0, 0), c_void_p()
        weakref.finalize(self, _dispose, index, unit).atexit = False
        standard = "c++20" if sources.mention(*_NEEDS_CXX20) or "-std=c++20" in sources.environment.nvcc else "c++17"
        macros, self._complaint = compilers_macros(sources, standard)
        texts = sources.shielded(macros) | sources.redirections | sources.texts
        texts[_main_file(sources)] = f"{texts.pop(sources.path)}\n\n{probes}"
        encoded = [(os.fsencode(path), text.encode(errors="replace")) for path, text in texts.items()]
        files = (CXUnsavedFile * len(encoded))(*(CXUnsavedFile(path, data, len(data)) for path, data in encoded))
        flags = [os.fsencode(flag) for flag in _flags(sources, standard, architecture)]
        path = os.fsencode(_main_file(sources))
        options = _KEEP_GOING | records_macros
        arguments = (index, path, (c_char_p * len(flags))(*flags), len(flags), files, len(files), options, byref(unit))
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
        return self._files.get(handle) or self._files.setdefault(handle, _File(self.tree.handle, handle, self.sources))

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
        return [absolute(path) for path, _ in self._opened()]

    def _opened(self) -> Iterator[tuple[str, str]]:
        """Each header of the user's, and the file that first included it."""
        for handle, places in self.inclusions.items():
            file = self._file(handle)
            if not file.is_ours and file.path != self.sources.path:
                yield file.path, self._file(places[0].file).path if places and places[0].file else self.sources.path

    def tell_sources(self) -> None:
        """Of the headers that it opened or missed."""
        opened, markers = list(self._opened()), self.sources.torch_markers
        expected = {markers[path] for path, _ in opened if path in markers}
        if expected and expected - {node.name for node in self.tree.root.children}:
            self.sources.do_without_torch()
        self.sources.note_opened(opened)
        for error in self.errors:
            if (match := _NOT_FOUND.match(error.message)) and (span := self.span_at(error.position)):
                self.sources.note_missing(match[1], span.file)

    def warnings(self) -> Iterator[str]:
        """The errors that lie in no function, yet may change what any of them means."""
        if self._complaint:
            yield self._complaint
        for error in self.errors:
            span, missing = self.span_at(error.position), _NOT_FOUND.match(error.message)
            if span is None:
                continue
            if missing and headers.may_matter(missing[1], f"<{missing[1]}>" in span.text):
                advice = "If it defines a macro, an overload or a specialisation, add its folder to include_dirs."
                yield str(SourceError(span, f"{missing[0]}, so the source is read without it", advice))
            elif not missing and _concerns_the_whole_file(error, span.text):
                advice = "The compiler would stop here. The source is read as if it went on."
                yield str(SourceError(span, error.message or "#error", advice))


def settled_parse(sources: headers.Sources, architecture: int | None) -> Parse:
    """One that has met no header that `sources` did not know of."""
    while True:
        size, parse = sources.size, Parse(sources, architecture)
        parse.tell_sources()
        if sources.size == size:
            return parse


def _concerns_the_whole_file(error: Diagnostic, line: str) -> bool:
    if error.message.startswith("static assertion failed"):
        return not any(note.message.startswith("in instantiation") for note in error.notes)
    return error.category in _OF_THE_PREPROCESSOR and line.lstrip().startswith("#")


def _main_file(sources: headers.Sources) -> str:
    """Text from a string lies in the folder that was the working one when it was given."""
    return os.path.join(sources.environment.folder, sources.path)


def _flags(sources: headers.Sources, standard: str, architecture: int | None) -> list[str]:
    flags = [*_FLAGS.split(), f"-std={standard}", f"-fmacro-prefix-map={_main_file(sources)}={sources.path}"]
    flags += [flag for flag, patterns in _FLAGS_BY_MENTION.items() if sources.mention(*patterns)]
    flags += [f"-I{folder}" for folder in (headers.TOOLKIT, *sources.include_dirs)]
    for folder in (headers.FOLDER, headers.STANDARD, native_folder() / "libcxx", native_folder() / "resource/include"):
        flags += ["-isystem", str(folder)]
    flags += [f"-isystem{folder}" for folder in sources.environment.system_dirs]
    defines = {"__CUDA_ARCH__": architecture, **sources.defines}
    flags += ["-include", str(headers.FIRST), *(f"-D{name}={value}" for name, value in defines.items())]
    return flags if architecture else [*flags, "-U__CUDA_ARCH__"]


def _diagnostic(handle: int) -> Diagnostic:
    notes = clang.getChildDiagnostics(handle)
    count = clang.getNumDiagnosticsInSet(notes) if notes else 0
    return Diagnostic(
        position(clang.getDiagnosticLocation(handle)),
        text_of(clang.getDiagnosticSpelling(handle)),
        tuple(_diagnostic(clang.getDiagnosticInSet(notes, at)) for at in range(count)),
        text_of(clang.getDiagnosticCategoryText(handle)),
    )


def _dispose(index: int, unit: c_void_p) -> None:
    clang.disposeTranslationUnit(unit)
    clang.disposeIndex(index)
