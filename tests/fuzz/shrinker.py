"""Makes a failing case small, by simplifying marked parts for as long as it fails in the same way."""

import re

from fuzz import marks


def shrink(case, fails):
    for launch in case.launches if len(case.launches) > 1 else ():
        if fails(alone := case._replace(launches=(launch,))):
            case = alone
            break
    for kinds in (marks.STATEMENT, marks.CONDITION + marks.VALUE, marks.STATEMENT):
        for part in ("body", "helpers"):
            case = _shrink_text(case, part, kinds, fails)
    return case


def _shrink_text(case, part, kinds, fails):
    """Statements go last first, so that uses go before their declarations."""
    text = getattr(case, part)
    position = len(text) + 1
    while True:
        waiting = [(end, start) for start, end in marks.spans(text) if end < position and text[start] in kinds]
        if not waiting:
            return case
        position, start = max(waiting)
        for simpler in _simpler(text[start:position]):
            candidate = case._replace(**{part: text[:start] + simpler + text[position:]})
            if not _lost_declaration(case, candidate) and fails(candidate):
                case, text, position = candidate, getattr(candidate, part), start + len(simpler) + 1
                break


def _simpler(marked):
    if marked[0] == marks.STATEMENT:
        return [""]
    if marked[0] == marks.CONDITION:
        return ["true", "false"]
    operands, reached = [], 0
    for start, end in marks.spans(marked)[1:]:
        if start >= reached:
            operands += [marked[start:end]] * (marked[start] == marks.VALUE)
            reached = end
    return list(dict.fromkeys(["real(0.5f)", *operands]))


def _lost_declaration(case, candidate):
    """Spares a compilation that is bound to fail."""
    pattern = r"(?:real\*?|int|Pair) ((?:v|c|q|row|pair|tile|helper)\d+)\b"
    before, after = (set(re.findall(pattern, each.text)) for each in (case, candidate))
    return not (before - after).isdisjoint(re.findall(r"\w+", candidate.text))
