"""The errors that users see, and the place in their source that one points to."""

from __future__ import annotations

from typing import NamedTuple


class Span(NamedTuple):
    """A place in the user's source, and the call that inlining brought it from."""

    file: str
    line: int
    column: int
    text: str = ""  # the whole source line
    caller: Span | None = None
    advice: str = ""  # the custom derivative that would replace the function around it

    def __str__(self) -> str:
        return f"{self.file}:{self.line}:{self.column}"


class Error(Exception):
    """The base of every error that retrograde raises."""


class ArgumentError(Error):
    """A call got something that it cannot take. Nothing was written."""


class SourceError(Error):
    """The CUDA source is invalid, unsupported, or cannot be differentiated."""

    def __init__(self, span: Span | None, cause: str, advice: str = "") -> None:
        super().__init__(span, cause, advice)
        self.span, self.cause, self.advice = span, cause, advice

    def __str__(self) -> str:
        span = self.span
        lines = [f"{span}: {self.cause}" if span else self.cause]
        if span and span.text:
            indent = "".join(c if c == "\t" else " " for c in span.text[: span.column - 1])
            start = max(0, len(indent) - 100)  # generated code can have very long lines
            lines += [f"    {span.text[start : start + 200]}", f"    {indent[start:]}^"]
        while span and span.caller:
            span = span.caller
            lines.append(f"called from {span}")
        return "\n".join([*lines, self.advice] if self.advice else lines)
