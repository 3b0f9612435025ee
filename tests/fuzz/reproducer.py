"""A failing case as a script."""

from pathlib import Path

from fuzz.case import indented
from fuzz.marks import unmarked


def reproducer(case, trials, device):
    launches = [
        each._replace(numbers={n: v for n, v in each.numbers.items() if n in case.parameters}) for each in case.launches
    ]
    return f'''import sys

sys.path.insert(0, {str(Path(__file__).parents[1])!r})
from fuzz.case import Case, Launch
from fuzz.check import check
from fuzz.verdicts import Trial

helpers = """{indented(unmarked(case.helpers))}"""
body = """
{indented(unmarked(case.body))}"""
parameters = {case.parameters}
launches = {launches}
case = Case({case.seed}, {case.real!r}, helpers, body, parameters, {case.unnamed}, launches)
case = case._replace(shared={case.shared}, narrow={case.narrow!r})
print(*check(case, {trials}, {device!r}), sep="\\n")
'''
