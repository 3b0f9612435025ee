"""What nvcc compiles in place of a file written for Clad: that file, and then each derivative that it asks for."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial

from retrograde.aot.clad_code import CladCode
from retrograde.aot.gradient_text import private_namespace
from retrograde.aot.pasting import included, macros_in, pasted, shielded, versioned
from retrograde.aot.targets import RUNNING
from retrograde.dispatch.functions import Instantiation, Library
from retrograde.dispatch.source import Source
from retrograde.errors import ArgumentError, SourceError
from retrograde.frontend.architectures import DEFAULT, Group, groups_of
from retrograde.frontend.clad.calls import CladProgram, Wanted, method_at
from retrograde.frontend.environment import Environment
from retrograde.frontend.unit import Unit
from retrograde.ir.core import Entry
from retrograde.limits import compilation

_FIND = """\
namespace rg::dispatch {{
namespace {{

__host__ __device__ inline Generated find(Asked asked) {{
#ifdef __CUDA_ARCH__
{}#else
{}#endif
  return {{}};
}}

}}  // namespace
}}  // namespace rg::dispatch
"""


def including(path: str) -> str:
    if '"' in path or "\n" in path:
        raise ArgumentError(f"{path!r} cannot be included: give it a name with no quote or line break")
    return f'#include "{path}"\n'


@compilation
def with_gradients(
    text: str,
    path: str,
    include_dirs: Sequence[str],
    defines: Mapping[str, str],
    source: str,
    environment: Environment,
    targets: Callable[[], Sequence[int]],
) -> str | None:
    """`text`, at `path`, is what the compiler sees of the file `source`. None if that asks for no derivative.

    `targets` gives the architectures that it is being built for.
    """
    program = CladProgram(text, path, include_dirs, defines, environment)
    if not program.uses_clad:
        return None
    unit = cache(partial(Unit, text, path, include_dirs, defines, environment))
    library = cache(lambda: Library(Source(text, path, list(include_dirs), dict(defines), environment), False))

    def generated(wanted: Wanted, number: int, architecture: int, on_host: bool) -> CladCode:
        lower = partial(_lower, unit(architecture), wanted, on_host)

        def primal() -> Instantiation:
            place = wanted.object and wanted.span  # local classes may share a name
            return _Lowered(library(), wanted.function, (architecture, on_host, str(place)), lower)

        try:
            return CladCode(wanted, f"gradient_{number}", lower, primal)
        except ArgumentError as error:
            raise SourceError(wanted.span, str(error)) from None

    architectures = targets() if program.uses_architecture() else []
    if architectures:
        gradients = _for_each_side(program, unit, generated, architectures)
    else:
        gradients = [generated(one, number, DEFAULT, False) for number, one in enumerate(program.wanted(DEFAULT), 1)]
    for warning in dict.fromkeys(warning for one in architectures or [DEFAULT] for warning in unit(one).warnings):
        warnings.warn(warning, stacklevel=1)
    on_device = "".join(each.device_test for each in gradients if each.wanted.on_device)
    on_host = "".join(each.test for each in gradients if each.wanted.on_host)
    running = [private_namespace("rg::targets", RUNNING.format(architectures[0]))] if architectures else []
    code = "\n".join([*running, *(each.text for each in gradients), _FIND.format(on_device, on_host)])
    headers = dict.fromkeys(header for one in gradients for header in one.includes)
    return "".join(
        [
            "#define RETROGRADE_GENERATES_GRADIENTS\n",
            included(["clad/Differentiator/Differentiator.h"]),
            shielded(versioned(pasted(headers)), set(defines)),
            including(source),
            "\n",
            shielded(versioned(code), macros_in(program.texts.values()) | defines.keys()),
        ]
    )


def _for_each_side(
    program: CladProgram,
    unit: Callable[[int], Unit],
    generated: Callable[[Wanted, int, int, bool], CladCode],
    targets: Sequence[int],
) -> list[CladCode]:
    """The host, and each GPU, may ask for other gradients, and mean another function by the same name."""
    gradients: list[CladCode] = []

    def add(wanted: Wanted, architectures: Sequence[int]) -> None:
        on_host = wanted.on_host and not wanted.is_kernel
        groups = groups_of(lambda one: _lower(unit(one), wanted, on_host), architectures)
        for group in groups:
            gradients.append(gradient := generated(wanted, len(gradients) + 1, group.architecture, on_host))
            if wanted.on_device:
                gradient.keep_to_devices(f"defined(__CUDA_ARCH__) && ({_any_of(group, architectures)})")
            elif len(groups) > 1:
                gradient.keep_to(group)

    for wanted in program.wanted(None):
        if wanted.on_host:
            add(wanted._replace(on_device=False), targets)
    askers: dict[object, tuple[Wanted, list[int]]] = {}
    for architecture in targets:
        for wanted in program.wanted(architecture):
            askers.setdefault(wanted.key, (wanted, []))[1].append(architecture)
    for wanted, architectures in askers.values():
        if wanted.on_device:
            add(wanted._replace(on_host=False), architectures)
    return gradients


def _lower(unit: Unit, wanted: Wanted, on_host: bool) -> Entry:
    if wanted.object is None:
        return unit.lower(wanted.function, on_host)
    call = wanted.object.call
    return unit.host.lower_found(lambda known: (method_at(known.parse, call), "operator()"), {})


def _any_of(group: Group, architectures: Sequence[int]) -> str:
    return " || ".join(f"__CUDA_ARCH__ == {one}" for one in architectures if group.has(one))


class _Lowered(Instantiation):
    """A function of the program, as forward mode takes one."""

    def __init__(self, library: Library, name: str, reading: tuple[object, ...], lower: Callable[[], Entry]) -> None:
        self._lower = lower
        super().__init__(library, name, ("for nvcc", *reading))

    def lower(self) -> Entry:
        return self._lower()
