"""Reads a source file however an editor saved it."""

from __future__ import annotations

import codecs
import math
import os
import re

from retrograde.errors import Error

MAX_BYTES = 16 << 20

_ENCODINGS = (
    "ascii utf_8 utf_16 utf_16_le utf_16_be utf_32 utf_32_le utf_32_be gbk cp932 cp949 cp950 cp1251 cp1252 latin_1"
)
_NOT_TEXT = re.compile(r"\0|\A[^\t-~]+\Z")


def read_source(path: str | os.PathLike[str]) -> str:
    """The file's text, with each line ended by a bare newline."""
    from charset_normalizer import from_bytes  # slow to import, and rg.compile needs none of it

    try:
        with open(path, "rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror}") from None
    except ValueError as error:
        raise Error(f"cannot read {path!r}: {error}") from None
    if len(data) > MAX_BYTES:
        raise Error(f"{path} is larger than {MAX_BYTES >> 20} MiB, the limit for a source file")
    readings = from_bytes(
        data.removeprefix(codecs.BOM_UTF8),
        cp_isolation=_ENCODINGS.split(),
        threshold=math.inf,  # code is not prose: however messy it looks, and in whatever language, take the best
        language_threshold=math.inf,
        preemptive_behaviour=False,
    )
    text = normalise_text(str(readings.best()))
    if _NOT_TEXT.search(text):
        raise Error(f"{path} is not a text file: pass the CUDA source")
    return text


def normalise_text(text: str) -> str:
    return text.removeprefix("\ufeff").rstrip("\x1a").replace("\r\n", "\n").replace("\r", "\n")
