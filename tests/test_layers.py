"""Imports run one way, from the front doors down to the IR."""

import ast
from collections import Counter
from pathlib import Path

import retrograde

# Each part may import only those before it. A module counts as the longest of these that its name starts with.
LAYERS = """
    errors ir plan notices limits suggestions compiler frontend runtime dispatch host_ad api frameworks elementwise ops
    frameworks.onnx aot cli torch jax onnx program __main__ __init__
"""
ORDER = LAYERS.split()


def layer(parts):
    return ORDER.index(".".join(parts[:2]) if ".".join(parts[:2]) in ORDER else parts[0])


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
        own = path.relative_to(root).with_suffix("").parts
        for package, *rest in imported_parts(path):
            upwards = package == "retrograde" and rest and layer(rest) > layer(own)
            if upwards or (package == "clang" and own[0] not in ("frontend", "cli")):
                wrong.append(f"{path.relative_to(root)} imports {'.'.join([package, *rest])}")
    assert not wrong


def test_no_two_classes_share_a_name():
    trees = [ast.parse(path.read_text(encoding="utf-8")) for path in Path(retrograde.__file__).parent.rglob("*.py")]
    names = Counter(node.name.lstrip("_") for tree in trees for node in tree.body if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == [
        "Function"
    ]  # the IR's, and `rg.torch`'s released one
