"""Runs destructors: of a host function's variables wherever their scope is left, and of device code's temporaries."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from retrograde.frontend.clang.layout import destructors_of, is_union, own_destructor
from retrograde.frontend.lower.frame import Frame, Lvalue
from retrograde.ir.core import const
from retrograde.ir.types import I32


def destroy(f: Frame, place: Lvalue) -> None:
    type = place.type
    if not destructors_of(type):
        return
    if type.is_array:
        with f.b.count(const(I32, type.length)) as done:
            destroy(f, f.element(place, f.b.apply("sub", type.length - 1, done)))
        return
    if destructor := own_destructor(type):
        f.invoke(destructor, [place.address])
    if is_union(type):
        return
    for field in reversed(type.fields):
        destroy(f, f.field(place, field))
    for base, _ in reversed(type.bases):
        destroy(f, f.as_base(place, base.type))


def leave(f: Frame, surviving: int) -> None:
    """Destroys all but the first `surviving` of the objects in scope."""
    for place in reversed(f.objects[surviving:]):
        destroy(f, place)


@contextmanager
def full_expression(f: Frame) -> Iterator[None]:
    """The temporaries that are made within end with it. So no reference that outlives it may be bound to one."""
    outer, objects, f.destroys_temporaries = f.destroys_temporaries, len(f.objects), True
    yield
    leave(f, objects)
    del f.objects[objects:]
    f.destroys_temporaries = outer
