"""Marks in generated text that say which parts may be simplified without making the kernel invalid."""

import re

STATEMENT, VALUE, CONDITION, END = "\x01", "\x02", "\x03", "\x04"


def optional(text):
    """Statements that may be left out."""
    return f"{STATEMENT}{text}{END}"


def value(text):
    """A real expression that a literal may replace, or any value marked within it."""
    return f"{VALUE}{text}{END}"


def condition(text):
    """A condition that may as well be always true or always false."""
    return f"{CONDITION}{text}{END}"


def unmarked(text):
    return re.sub("[\x01-\x04]", "", text)


def spans(text):
    """The start and end of each marked part, outer ones first."""
    found, open_at = [], []
    for mark in re.finditer("[\x01-\x04]", text):
        if mark.group() == END:
            found.append((open_at.pop(), mark.end()))
        else:
            open_at.append(mark.start())
    return sorted(found)
