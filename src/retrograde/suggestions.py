"""What to say after a name that is not known."""

from __future__ import annotations

from collections.abc import Iterable


def suggestion(name: str, known: Iterable[str]) -> str:
    """The end of a sentence: the nearest of the `known` names, or else the first few."""
    import difflib

    names = list(known)
    if nearest := difflib.get_close_matches(name, names, n=1):
        return f"; did you mean '{nearest[0]}'?"
    return f"; there {'is' if len(names) == 1 else 'are'} {', '.join(names[:12])}" if names else ""
