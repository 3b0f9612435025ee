"""A source that tests `__CUDA_ARCH__` is several programs. This sorts the GPUs by the program that they run."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Callable, Sequence
from enum import Enum
from typing import TYPE_CHECKING, NamedTuple

from retrograde.errors import Error, Span

if TYPE_CHECKING:
    from retrograde.ir.core import Entry

DEFAULT = 900  # where there is no GPU
_KNOWN = (500, 520, 530, 600, 610, 620, 700, 720, 750, 800, 860, 870, 880, 890, 900, 1000, 1010, 1030, 1100, 1200, 1210)

_PRESENCE = re.compile(r"\b(?:ifn?def|defined)[\s(]+__CUDA_ARCH(?:_LIST)?__")
_COMPARISON = re.compile(
    r"(?:\b(?:el)?if|&&|\|\|)[\s(!]*__CUDA_ARCH__\s*([<>=!]=?)\s*([1-9]\d*)(?=[ \t]*(?:[)\n]|&&|\|\|))"
)
_CHANGES = {">=": (0,), "<": (0,), ">": (1,), "<=": (1,)}  # how far above its number a test changes its answer

# It defines RG_ARCH. The host's pass must see the same kernels as the device's.
_WHICH = """\
#undef RG_ARCH
#if defined(__CUDA_ARCH__)
#define RG_ARCH __CUDA_ARCH__
#elif defined(__CUDA_ARCH_LIST__)
#define RG_FIRST(first, ...) first
#define RG_FIRST_OF(...) RG_FIRST(__VA_ARGS__, 0)
#define RG_ARCH RG_FIRST_OF(__CUDA_ARCH_LIST__)
#else
#define RG_ARCH {}
#endif
"""


class Group(NamedTuple):
    """Architectures that run one program, or for which it is refused for one reason."""

    architecture: int  # one of them
    ranges: list[tuple[int, int | None]]
    refusal: Error | None

    def holds(self, number: str) -> str:
        """A C++ condition on a value of `__CUDA_ARCH__`."""
        tests = []
        for start, stop in self.ranges:
            bounds = [f"{number} {relation} {bound}" for relation, bound in ((">=", start), ("<", stop)) if bound]
            tests.append(" && ".join(bounds) or "1")
        return tests[0] if len(tests) == 1 else " || ".join(f"({test})" for test in tests)

    def has(self, architecture: int) -> bool:
        return any(start <= architecture and (stop is None or architecture < stop) for start, stop in self.ranges)

    def error_line(self) -> str:
        cause = str(self.refusal).partition("\n")[0].replace("\\", "/").replace('"', "'")
        return f'#error "there is no gradient for this architecture: {cause}"\n'


def worth_reading(texts: Sequence[str]) -> tuple[int, ...]:
    """The architectures at which the meaning of these texts may change, and the oldest. None if there is no change."""
    code = _PRESENCE.sub("", "\n".join([*texts, ""]))
    if "__CUDA_ARCH" in _COMPARISON.sub("", code):
        return _KNOWN
    bounds = {int(number) + step for test, number in _COMPARISON.findall(code) for step in _CHANGES.get(test, (0, 1))}
    found = {min((one for one in _KNOWN if one >= bound), default=_KNOWN[0]) for bound in bounds}
    return tuple(sorted({_KNOWN[0], *found})) if bounds else ()


def groups_of(lower: Callable[[int], Entry], architectures: Sequence[int], at_hand: int = 0) -> list[Group]:
    """Each of `architectures` stands for those up to the next. `at_hand`, which has been read, stands for its own."""
    if at_hand and not architectures:
        return [Group(at_hand, [(0, None)], None)]
    groups: dict[str, Group] = {}
    ordered = sorted(set(architectures))
    for architecture, start, stop in zip(ordered, [0, *ordered[1:]], [*ordered[1:], None], strict=False):
        if at_hand and start <= at_hand and (stop is None or at_hand < stop):
            architecture = at_hand
        try:
            key, refusal = _fingerprint(lower(architecture)), None
        except Error as error:
            key, refusal = str(error), error
        ranges = groups.setdefault(key, Group(architecture, [], refusal)).ranges
        ranges.append((ranges.pop()[0] if ranges and ranges[-1][1] == start else start, stop))
    return list(groups.values())


def alternatives(groups: Sequence[Group], write: Callable[[int], str], usual: int) -> str:
    """Text of which the preprocessor keeps what `write` gives for the target; for `usual`, if there is no target."""
    if len(groups) == 1:
        return write(usual)
    parts = [_WHICH.format(usual)]
    for at, group in enumerate(groups):
        try:
            text = group.error_line() if group.refusal else write(group.architecture)
        except Error as error:
            text = group._replace(refusal=error).error_line()
        parts.append(f"#{'elif' if at else 'if'} {group.holds('RG_ARCH')}\n{text}")
    return "\n".join([*parts, "#endif\n"])


def _fingerprint(entry: Entry) -> str:
    """Equal for two graphs of objects that are alike, wherever in the source each came from."""
    digest, numbers = hashlib.sha256(), dict[int, int]()
    pending: list[object] = [entry]
    while pending:
        item = pending.pop()
        if isinstance(item, Span):
            continue
        if isinstance(item, list | tuple | dict):
            text = f"[{len(item)}"
            pending += item.items() if isinstance(item, dict) else item
        elif isinstance(item, Enum) or not hasattr(item, "__dict__"):
            text = repr(item)
        elif id(item) in numbers:
            text = f"#{numbers[id(item)]}"
        else:
            text, numbers[id(item)] = type(item).__name__, len(numbers)
            pending.append(vars(item) | {"serial": None})  # which counts the values that were made before
        digest.update(ascii(text).encode())
    return digest.hexdigest()
