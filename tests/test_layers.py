"""Imports run one way, from the front doors down to the IR."""

import ast
from pathlib import Path

import retrograde

# Each part may import only those before it.
LAYERS = """
    errors ir program conditions request limits suggestions deduction source_file environment architectures
    analysis passes autodiff schedule emit compiler frontend
    runtime launching arguments objects variables source functions untyped
    adjoint_arguments warm_calls variants hosts module explanation instances in_place gradients tangents checks
    frameworks elementwise ops torch jax onnx export cli __main__ __init__
"""
ORDER = LAYERS.split()


def imported_parts(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom):
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        else:
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        yield from (name.split(".") for name in names)


def test_imports_run_one_way():
    root, wrong = Path(retrograde.__file__).parent, []
    for path in root.rglob("*.py"):
        own = path.relative_to(root).parts[0].removesuffix(".py")
        for package, *rest in imported_parts(path):
            upwards = package == "retrograde" and rest and ORDER.index(rest[0]) > ORDER.index(own)
            if upwards or (package == "clang" and own not in ("frontend", "cli")):
                wrong.append(f"{path.relative_to(root)} imports {'.'.join([package, *rest])}")
    assert not wrong
