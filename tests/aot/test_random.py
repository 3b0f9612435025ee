"""The fuzzer's kernels, exported: their gradients against its truth, and their guards against Python's answers."""

import random
import subprocess
from contextlib import suppress

import numpy as np
import pytest
from fuzz.generator import generate
from fuzz.problem import Problem
from fuzz.truth import NoTruth, Truth

import retrograde as rg
from retrograde.aot.condition_text import condition_lines
from retrograde.aot.host_text import SHAPE
from retrograde.aot.plans import Options, variants_of
from retrograde.aot.samples import Hints
from retrograde.aot.subject import Subject, choose_floats
from retrograde.api.module import target_of
from retrograde.compiler.codegen.expressions import UNARY, Expression
from retrograde.plan.guards import Guards

from .conftest import STAND_IN
from .library import Library


def integers_of(case, launch):
    return {
        name: launch.numbers[name] for name, type in case.parameters.items() if "*" not in type and "real" not in type
    }


def variants(case):
    """None if the kernel has no gradient, or none but for one block."""
    function, first = target_of(rg.compile(case.source).kernel, "this test").fixed, case.launches[0]
    with suppress(rg.Error):
        subject = Subject.of(function.lower(), choose_floats(function.lower(), frozenset(case.names)).named)
        hints = Hints((first.block,) * (case.seed % 2), first.grid, values=integers_of(case, first))
        found = variants_of(subject, Options(hints))
        if len(found) > 1:
            return subject, found
    return None


@pytest.mark.parametrize("seeds", [range(8)], ids=str)
def test_gradients_at_launches_that_they_were_not_tuned_for(seeds, nvcc, tmp_path):
    cases, gradients = [case for case in map(generate, seeds) if not case.narrow and variants(case)], {}
    for case in cases:
        source, first = tmp_path / f"kernel_{case.seed}.cu", case.launches[0]
        source.write_text(case.source)
        options = [f"--with={name}={value}" for name, value in integers_of(case, first).items()]
        options += [f"--{what}={','.join(map(str, getattr(first, what)))}" for what in ("grid", "block")]
        gradients[source.stem] = [source, "kernel", f"--wrt={','.join(case.names)}", *options * (case.seed % 3 > 0)]

    ran = set()
    with Library(nvcc, tmp_path, gradients) as library:
        for case in cases:
            truth = Truth(case)
            for number, launch in enumerate(case.launches):
                with suppress(NoTruth):
                    ran.add(
                        run(library, Problem(case, launch, truth), together=number % 2 and "alignas" not in case.text)
                    )
    assert {"tuned", "general"} <= ran


def run(library, problem, together):
    case, (grid, block, _) = problem.case, problem.launch
    seeds = {name: problem.noise(name, "seed") for name in case.names}
    arrays = {name: value for name, value in problem.arguments.items() if isinstance(value, np.ndarray)}
    arrays |= {f"adjoint of {name}": seed for name, seed in seeds.items()}
    arrays = dict(sorted(arrays.items(), key=lambda item: -item[1].itemsize))
    pointers = library.put(*arrays.values()) if together else [library.put(array)[0] for array in arrays.values()]
    placed = dict(zip(arrays, pointers, strict=True))
    arguments = [placed.get(name, value) for name, value in problem.arguments.items()]
    adjoints = {name: placed.pop(f"adjoint of {name}") for name in seeds}
    shared = case.shared * np.dtype(problem.precision.dtype).itemsize
    variant = library.execute(f"kernel_{case.seed}", grid, block, *arguments, *adjoints.values(), shared_mem=shared)
    assert all(np.array_equal(library.get(pointer), arrays[name]) for name, pointer in placed.items())
    problem.require_gradients(seeds, {name: library.get(pointer) for name, pointer in adjoints.items()})
    return variant


def launches_near(case, members, draw, count):
    """Their grids, blocks, shared bytes and arguments."""
    for _ in range(count):
        launch = draw.choice(case.launches)
        integers = integers_of(case, launch)
        inputs = [
            *(*launch.grid, 1, 1)[:3],
            *(*launch.block, 1, 1)[:3],
            0,
            *(integers.get(m.label, 1) for m in members),
        ]
        for at in draw.sample(range(len(inputs)), draw.randrange(4)):
            changed = draw.choice([inputs[at] + 1, inputs[at] - 1, 2 * inputs[at], 1, 0, 7, 1000, 60000])
            inputs[at] = max(changed, 1) if at < 6 else max(changed, members[at - 7].type.lowest if at > 6 else 0)
        yield inputs


@pytest.mark.parametrize("seeds", [range(20)], ids=str)
def test_conditions_have_the_same_answers_in_cpp(seeds, tmp_path):
    text, calls, expected = (
        ['#include "export/arrays.cuh"\n#include "export/proof.cuh"\nstruct Arguments { long long n[40]; };'],
        [],
        [],
    )
    for case in map(generate, seeds):
        subject, found = variants(case) or (None, None)
        if not subject:
            continue
        guards = found[0].guards
        rows = list(launches_near(case, subject.members, random.Random(case.seed), 40))
        text.append(f"long long rows_{case.seed}[][47] = {str(rows).replace('[', '{').replace(']', '}')};")
        inputs = SHAPE + [Expression(f"({one.type.cuda})a.n[{at}]", UNARY) for at, one in enumerate(subject.members)]
        for guard in (one for one in guards.each if one.kind != "covered"):
            alone = Guards(guards.symbols, (guard,))
            lines = condition_lines(guards.symbols, [(guard, True)], inputs)
            text += [f"bool holds_{len(calls)}(const rg::Launch& launch, const Arguments& a) {{", *lines, "}"]
            calls.append(f"answer(holds_{len(calls)}, rows_{case.seed});")
            expected.append("".join(str(int(alone.answer(row, ())[0])) for row in rows))
    text.append("""
        void answer(bool holds(const rg::Launch&, const Arguments&), long long (&rows)[40][47]) {
            for (long long* n : rows)
                putchar('0' + holds({dim3(n[0], n[1], n[2]), dim3(n[3], n[4], n[5])}, *(Arguments*)(n + 7)));
            putchar(' ');
        }""")
    (tmp_path / "answers.cu").write_text("\n".join([*text, "int main() {", *calls, "}"]))
    subprocess.run([STAND_IN, "answers.cu", "-o", "answers"], cwd=tmp_path, check=True)
    assert subprocess.check_output(tmp_path / "answers", text=True).split() == expected
    assert sum("0" in answers and "1" in answers for answers in expected) > len(seeds)
