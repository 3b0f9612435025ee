"""Reads a source file however an editor saved it."""

from __future__ import annotations

import codecs
import os

from retrograde.errors import Error

MAX_BYTES = 16 << 20

_MARKS = (  # UTF-32's little-endian mark begins with UTF-16's, so it goes first
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)


def read_source(path: str | os.PathLike[str]) -> str:
    """The file's text, with each line ended by a bare newline."""
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror}") from None
    except ValueError as error:
        raise Error(f"cannot read {path!r}: {error}") from None
    if len(data) > MAX_BYTES:
        raise Error(f"{path} is larger than {MAX_BYTES >> 20} MiB, the limit for a source file")
    text = _decode(data)
    if "\0" in text:
        raise Error(f"{path} is not a text file: pass the CUDA source")
    return normalise_text(text)


def normalise_text(text: str) -> str:
    return text.removeprefix("\ufeff").rstrip("\x1a").replace("\r\n", "\n").replace("\r", "\n")


def _decode(data: bytes) -> str:
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return data.decode(encoding, errors="replace")
    for zeros, others, encoding in ((data[1::2], data[::2], "utf-16-le"), (data[::2], data[1::2], "utf-16-be")):
        if zeros.count(0) > len(zeros) / 2 > 4 * others.count(0):  # mostly ASCII, in UTF-16 with no mark
            return data.decode(encoding, errors="replace")
    try:
        return data.decode("utf-8")
    except UnicodeDecodeError:
        return "\n".join(map(_decode_line, data.split(b"\n")))


def _decode_line(line: bytes) -> str:
    """GBK's second byte can be a backslash, which would join the next line to a comment if read as Latin-1."""
    for encoding in ("utf-8", "gbk") if _has_adjacent_high_bytes(line) else ("utf-8",):
        try:
            return line.decode(encoding)
        except UnicodeDecodeError:
            continue
    return line.decode("latin-1")


def _has_adjacent_high_bytes(line: bytes) -> bool:
    return any(line[at] >= 0x80 and (line[at + 1] >= 0x80 or line[at + 1] == ord("\\")) for at in range(len(line) - 1))
