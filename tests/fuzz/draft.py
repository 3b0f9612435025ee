"""The state of a kernel while it is generated."""

import random
from collections import Counter
from dataclasses import dataclass, field, replace
from typing import NamedTuple

FULL_MASK = "0xffffffffu"
STEP = "step"  # a parameter that is 1, 2 or 3


class Axis(NamedTuple):
    """An index in `range(low, extent)`. Extents are text that means the same in C++ and in Python."""

    name: str
    extent: str
    low: int = 0
    private: bool = False  # one thread takes all its values
    role: str = ""  # loops of one role give each value to the same thread


class Shift(NamedTuple):
    """What may be added to an index. It lies in `-below..above`."""

    text: str
    below: str
    above: str


@dataclass(frozen=True)
class Scope:
    """What the code at one place may use and do."""

    variables: tuple = ()  # reals that it may assign to
    constants: tuple = ()  # reals that it may only read
    integers: tuple = ()  # never negative
    counters: tuple = ()  # integers that it may assign to
    rows: tuple = ()  # local arrays, with their lengths
    pairs: tuple = ()
    tiles: tuple = ()
    axes: tuple = ()
    shifts: tuple = ()
    owner: tuple = ()  # axes whose values no other thread has all of
    jumps: tuple = ()
    memory: bool = True  # whether the kernel's parameters are in sight
    together: bool = False  # every thread of the block that has not returned comes here
    mask: str = ""  # the lanes that come here together, if known
    looping: bool = False
    depth: int = 0
    work: int = 1  # how often it runs in a launch, roughly

    def but(self, **changes):
        return replace(self, **changes)

    def plus(self, **more):
        return replace(self, **{name: (*getattr(self, name), item) for name, item in more.items()})

    def inner(self, **changes):
        return replace(self, depth=self.depth + 1, **changes)

    def divergent(self):
        return self.inner(together=False, mask="")

    def repeated(self, passes):
        return replace(self, looping=True, work=self.work * passes, jumps=("return",) * ("return" in self.jumps))


@dataclass
class Draft:
    random: random.Random
    wild: float = 0.0  # how often it writes what no optimisation expects
    fixed: bool = False  # every size is a literal, as under templates and macros
    rearranged: bool = False  # it has second loops, triples, and tiles in a flat block
    family: str = ""
    custom: float = 0.0  # how often it calls a function with a custom derivative
    narrow: str = ""  # the 16-bit float that some arrays hold, if any
    precision: str = ""  # "float" or "double", if the body depends on it
    fuel: int = 0  # statements still to write
    index_type: str = "int"
    block: tuple = (1, 1, 1)
    declared: dict = field(default_factory=dict)
    choices: dict = field(default_factory=dict)  # the values that each integer parameter may take
    lengths: dict = field(default_factory=dict)  # for each array, lengths that it must reach
    inputs: list = field(default_factory=list)
    sums: list = field(default_factory=list)
    outputs: dict = field(default_factory=dict)  # by the roles of their owner's axes
    loop_extents: list = field(default_factory=list)
    helpers: list = field(default_factory=list)
    scratch: list = field(default_factory=list)
    shared: int = 0
    returns: bool = False  # some threads may have left before a collective
    repeatable: bool = True  # two threads with the same indices would not race
    counts: Counter = field(default_factory=Counter)

    @property
    def threads(self):
        return self.block[0] * self.block[1] * self.block[2]

    @property
    def regular(self):
        """Whether nearly all addresses are affine."""
        return self.family in ("regular", "cells", "list")

    def chance(self, probability):
        return self.random.random() < probability

    def oddly(self, probability):
        """For what would keep neighbouring cells from being worked on together."""
        return self.chance(probability * (0.12 if self.family == "cells" else 1))

    def pick(self, *options):
        return self.random.choice(options)

    def weighted(self, weights):
        return self.random.choices(list(weights), [float(weight) for weight in weights.values()])[0]

    def name(self, stem):
        self.counts[stem] += 1
        return f"{stem}{self.counts[stem]}"

    def parameter(self, stem, type):
        name = self.name(stem)
        self.declared[name] = type
        return name

    def size(self, *values, literal=0.2):
        """An integer that takes one of `values` in each launch."""
        if self.chance(literal) or (self.fixed and literal):
            return str(self.pick(*values))
        name = self.parameter("n", "int")
        self.choices[name] = values
        return name

    def most(self, extent):
        return evaluate(extent, {name: max(values) for name, values in self.choices.items()})

    def reach(self, array, length):
        self.lengths.setdefault(array, []).append(length)


def evaluate(text, numbers):
    return eval(text.replace("/", "//"), {"__builtins__": {"max": max}}, numbers)
