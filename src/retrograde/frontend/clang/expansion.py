"""What the user's macros expand to, nearly, so that limits are counted before clang can overrun its stack or memory.

It reads no `#if`, and takes each macro's last definition. Clang never sees this text.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable

from retrograde.frontend.source_file import MAX_BYTES

_LITERAL = r""""(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])'"""
DEFINITION = re.compile(r"^[ \t]*#[ \t]*define[ \t]+(\w+)(?:\(([^)]*)\))?((?:\\\n|.)*)", re.MULTILINE)
_LITERAL_OR_COMMENT = re.compile(rf"({_LITERAL})|//.*|/\*[\s\S]*?\*/")
_NAME = re.compile(rf"{_LITERAL}|^[ \t]*#(?:\\\n|.)*|\w+", re.MULTILINE)  # or a directive, which is no macro's name
_PARAMETER = re.compile(rf"{_LITERAL}|\s*##\s*|(#\s*)?(\w+)")
_OPENING = re.compile(r"\s*\(")
_PUNCTUATION = re.compile(rf"{_LITERAL}|[(),]")


class TooLong(Exception):
    """The expansion passes the limit for a file."""


class Expander:
    def __init__(self, texts: Iterable[str]) -> None:
        self.definitions: dict[str, tuple[list[str] | None, str]] = {}
        self.expansions: dict[tuple[str, ...], str] = {}
        for text in texts:
            for match in DEFINITION.finditer(without_comments(text)):
                parameters = re.sub(r"(?<!\w)\.\.\.", "__VA_ARGS__", match[2] or "")
                names = None if match[2] is None else re.findall(r"\w+", parameters)
                self.definitions[match[1]] = names, match[3].replace("\\\n", " ").strip()

    def expanded(self, text: str) -> str:
        """Each line keeps its number."""
        return self.expand(without_comments(text), set()) if self.definitions else text

    def expand(self, text: str, active: set[str]) -> str:
        pieces, done, at, length = [], 0, 0, 0
        while match := _NAME.search(text, at):
            name, at = match[0], match.end()
            if name not in self.definitions or name in active:
                continue
            arguments: list[str] = []
            if self.definitions[name][0] is not None:
                if not (call := _read_call(text, at)):
                    continue
                arguments, at = call
            expansion = self.use(name, arguments, active)
            pieces += [text[done : match.start()], expansion, "\n" * text.count("\n", match.start(), at)]
            done, length = at, length + len(expansion)
            if length > MAX_BYTES:
                raise TooLong
        return "".join([*pieces, text[done:]])

    def use(self, name: str, arguments: list[str], active: set[str]) -> str:
        if (key := (name, *arguments)) not in self.expansions:
            names, body = self.definitions[name]
            given = dict(zip(names or (), arguments, strict=False))
            if names:
                given[names[-1]] = ",".join(arguments[len(names) - 1 :])

            def substitute(match: re.Match[str]) -> str:
                if match[1] or match[0].strip() == "##":
                    return '""' if match[1] else ""
                return self.expand(given[match[0]], active) if match[0] in given else match[0]

            body = _PARAMETER.sub(substitute, body)
            if len(body) > MAX_BYTES:
                raise TooLong
            active.add(name)
            self.expansions[key] = self.expand(body, active)
            active.remove(name)
        return self.expansions[key]


@functools.lru_cache(maxsize=2048)  # a library has hundreds of headers, and each is asked for many times
def without_comments(text: str, keep_literals: bool = True) -> str:
    """The rest keeps its lines and columns. As in C++, a directive goes on through a comment of several lines."""

    def blank(match: re.Match[str]) -> str:
        if match[1] and keep_literals:
            return match[0]
        return "\\\n".join(" " * len(line) for line in match[0].split("\n"))

    return _LITERAL_OR_COMMENT.sub(blank, text)


def _read_call(text: str, at: int) -> tuple[list[str], int] | None:
    """The arguments in the parentheses that open at `at`, and where those end."""
    if not (opening := _OPENING.match(text, at)):
        return None
    arguments, start, depth = [], opening.end(), 1
    for match in _PUNCTUATION.finditer(text, start):
        depth += (match[0] == "(") - (match[0] == ")")
        if depth == 0 or (depth == 1 and match[0] == ","):
            arguments.append(text[start : match.start()].replace("\n", " ").strip())
            start = match.end()
        if depth == 0:
            return arguments, start
    return None
