"""Reads a source file however an editor saved it."""

from __future__ import annotations

import json
import os

from retrograde.errors import Error

MAX_BYTES = 16 << 20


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
    text = normalise_text(data.decode(json.detect_encoding(data), errors="replace"))  # UTF-8, UTF-16 or UTF-32
    if "\0" in text:
        raise Error(f"{path} is not a text file: pass the CUDA source")
    return text


def normalise_text(text: str) -> str:
    return text.removeprefix("\ufeff").rstrip("\x1a").replace("\r\n", "\n").replace("\r", "\n")
