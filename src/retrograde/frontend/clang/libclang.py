"""Loads libclang and declares the part of its C interface that we use.

The wheel's own bindings take 0.18 s to import, lack a third of these functions, and fail on kinds that they don't list.
"""

from __future__ import annotations

import ctypes
import functools
import importlib.util
import re
from ctypes import CFUNCTYPE, POINTER, Structure, c_char_p, c_double, c_int, c_longlong, c_uint, c_ulong, c_void_p
from pathlib import Path
from typing import Any

from retrograde.errors import Error

_OLDEST_VERSION = 22
_CONTINUE = 1
# TensorFlow requires the package `libclang`, whose files have the same names. It stays installed, under ours.
_REINSTALL = 'run `pip install --force-reinstall --no-deps "libclang-ng>=22.1,<23"`'


class CXString(Structure):
    _fields_ = (("data", c_void_p), ("flags", c_uint))


class CXCursor(Structure):
    _fields_ = (("kind", c_int), ("xdata", c_int), ("decl", c_void_p), ("stmt", c_void_p), ("unit", c_void_p))


class CXType(Structure):
    _fields_ = (("kind", c_int), ("identity", c_void_p), ("unit", c_void_p))


class CXLocation(Structure):
    _fields_ = (("manager", c_void_p), ("options", c_void_p), ("identity", c_uint))


class CXRange(Structure):
    _fields_ = (("manager", c_void_p), ("options", c_void_p), ("start", c_uint), ("end", c_uint))


class CXRangeList(Structure):
    _fields_ = (("count", c_uint), ("ranges", POINTER(CXRange)))


class CXUnsavedFile(Structure):
    _fields_ = (("name", c_char_p), ("contents", c_char_p), ("length", c_ulong))


ChildVisitor = CFUNCTYPE(c_int, CXCursor, CXCursor, ctypes.py_object)
MemberVisitor = CFUNCTYPE(c_int, CXCursor, ctypes.py_object)
InclusionVisitor = CFUNCTYPE(None, c_void_p, POINTER(CXLocation), c_uint, ctypes.py_object)

# By result type, then argument types. Integer results and pointers to results need no declaration.
_SIGNATURES: list[tuple[Any, tuple[Any, ...], str]] = [
    (c_void_p, (c_int, c_int), "createIndex"),
    (c_int, (c_void_p, c_char_p, c_void_p, c_int, c_void_p, c_uint, c_uint, c_void_p), "parseTranslationUnit2"),
    (None, (c_void_p,), "disposeTranslationUnit disposeIndex disposeDiagnostic EvalResult_dispose"),
    (c_int, (c_void_p,), "getNumDiagnostics getNumDiagnosticsInSet getDiagnosticSeverity EvalResult_getKind"),
    (c_void_p, (c_void_p, c_uint), "getDiagnostic getDiagnosticInSet"),
    (c_void_p, (c_void_p,), "getChildDiagnostics"),
    (CXLocation, (c_void_p,), "getDiagnosticLocation"),
    (CXString, (c_void_p,), "getDiagnosticSpelling getDiagnosticCategoryText getFileName"),
    (CXString, (), "getClangVersion"),
    (c_char_p, (CXString,), "getCString"),
    (None, (CXString,), "disposeString"),
    (c_void_p, (c_void_p, c_void_p, c_void_p), "getFileContents"),
    (None, (c_void_p, InclusionVisitor, ctypes.py_object), "getInclusions"),
    (POINTER(CXRangeList), (c_void_p, c_void_p), "getSkippedRanges"),
    (CXCursor, (c_void_p,), "getTranslationUnitCursor"),
    (c_int, (CXCursor, ChildVisitor, ctypes.py_object), "visitChildren"),
    (c_int, (CXType, MemberVisitor, ctypes.py_object), "Type_visitFields visitCXXBaseClasses visitCXXMethods"),
    (CXCursor, (CXCursor,), "getCursorReferenced getCursorDefinition getCanonicalCursor getCursorSemanticParent"),
    (CXCursor, (CXCursor,), "Cursor_getVarDeclInitializer getSpecializedCursorTemplate"),
    (CXCursor, (CXCursor, c_uint), "Cursor_getArgument"),
    (CXString, (CXCursor,), "getCursorSpelling getCursorDisplayName Cursor_getMangling Cursor_getGCCAssemblyTemplate"),
    (CXString, (CXCursor, c_void_p), "getCursorPrettyPrinted"),
    (CXString, (c_int,), "getCursorKindSpelling"),
    (CXType, (CXCursor,), "getCursorType getCursorResultType getEnumDeclIntegerType"),
    (CXType, (CXCursor, c_uint), "Cursor_getTemplateArgumentType"),
    (CXLocation, (CXCursor,), "getCursorLocation"),
    (CXRange, (CXCursor,), "getCursorExtent"),
    (CXLocation, (CXRange,), "getRangeStart getRangeEnd"),
    (c_longlong, (CXCursor,), "Cursor_getOffsetOfField getEnumConstantDeclValue"),
    (c_longlong, (CXCursor, CXCursor), "getOffsetOfBase"),
    (c_longlong, (CXCursor, c_uint), "Cursor_getTemplateArgumentValue"),
    (c_void_p, (CXCursor,), "Cursor_Evaluate"),
    (c_longlong, (c_void_p,), "EvalResult_getAsLongLong"),
    (c_double, (c_void_p,), "EvalResult_getAsDouble"),
    (CXType, (CXType,), "getCanonicalType getUnqualifiedType getPointeeType getArrayElementType getResultType"),
    (CXType, (CXType, c_uint), "getArgType Type_getTemplateArgumentAsType"),
    (CXCursor, (CXType,), "getTypeDeclaration"),
    (CXString, (CXType,), "getTypeSpelling"),
    (c_longlong, (CXType,), "Type_getSizeOf Type_getAlignOf getArraySize"),
]


@functools.cache
def native_folder() -> Path:
    """Where the wheel keeps the library, and clang's and libc++'s headers."""
    spec = importlib.util.find_spec("clang")
    for folder in (spec and spec.submodule_search_locations) or ():
        if Path(folder, "native").is_dir():
            return Path(folder, "native")
    raise Error(f"libclang is not installed: {_REINSTALL}")


class _Bindings:
    """The C functions, without their `clang_` prefix."""

    def __getattr__(self, name: str) -> Any:
        function = getattr(_load(), f"clang_{name}")
        setattr(self, name, function)
        return function


@functools.cache
def _load() -> ctypes.CDLL:
    paths = [path for path in native_folder().glob("libclang.*") if path.suffix in (".so", ".dylib", ".dll")]
    try:
        library = ctypes.CDLL(str(paths[0] if paths else native_folder() / "libclang.so"))
    except OSError as error:
        raise Error(f"cannot load libclang ({error}): {_REINSTALL}") from None
    library.clang_getClangVersion.restype, library.clang_getCString.restype = CXString, c_char_p
    version = re.search(rb"version (\d+)", library.clang_getCString(library.clang_getClangVersion()))
    if not version or int(version[1]) < _OLDEST_VERSION:
        raise Error(f"an older libclang has overwritten libclang-ng's files: {_REINSTALL}")
    for result, arguments, names in _SIGNATURES:
        for name in names.split():
            function = getattr(library, f"clang_{name}")
            function.restype, function.argtypes = result, arguments
    return library


clang = _Bindings()


def text_of(string: CXString) -> str:
    """The string's text. It is freed."""
    data: bytes = clang.getCString(string) or b""
    clang.disposeString(string)
    return data.decode(errors="surrogateescape")


def _keep(cursor: CXCursor, found: list[CXCursor]) -> int:
    found.append(cursor)
    return _CONTINUE


_keep_member = MemberVisitor(_keep)
_keep_child = ChildVisitor(lambda cursor, _parent, found: _keep(cursor, found))


def children_of(cursor: CXCursor) -> list[CXCursor]:
    found: list[CXCursor] = []
    clang.visitChildren(cursor, _keep_child, found)
    return found


def members_of(record: CXType, visit: Any) -> list[CXCursor]:
    """`visit` is libclang's function for fields, methods or bases."""
    found: list[CXCursor] = []
    visit(record, _keep_member, found)
    return found
