"""The caller's side of a kernel that is used as a function. TorchDynamo traces this file, so it stays plain."""

from __future__ import annotations

import functools
import json
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from retrograde.dispatch.functions import Callee
from retrograde.dispatch.rearranged import split_path
from retrograde.errors import ArgumentError
from retrograde.ir.types import leaves
from retrograde.suggestions import suggestion

Callback = Callable[[Any], Any]
Outputs = Mapping[str, Any]  # each a callback, "inout", or for a struct such a mapping of its fields


class UnknownInput(ArgumentError, AttributeError):
    """Also an AttributeError, so that `hasattr` works on the inputs."""


class Inputs:
    """What a callback gets: each input by name, as `a.u` or `a["in"]`."""

    def __init__(self, values: dict[str, Any]) -> None:
        self._rg_values = values

    def __getitem__(self, name: str) -> Any:
        if name not in self._rg_values:
            raise UnknownInput(
                f"a callback asked for '{name}', which is not an input{suggestion(name, self._rg_values)}"
            )
        return self._rg_values[name]

    def __getattr__(self, name: str) -> Any:
        values = self._rg_values
        return values[name] if name in values else self[name]


class Flat:
    """A call as flat lists. `layout` is JSON for its inputs, output shapes and launch, with a letter for each item.

    After a bar, it may mark some of the arrays, by index. Those that are `batched` have one more axis, the first, and
    so do the results. A backward pass may follow for those that are `needed`.
    """

    def __init__(self, layout: str, arrays: Sequence[Any], integers: Sequence[Any], floats: Sequence[Any]) -> None:
        self.layout, self.arrays, self.integers, self.floats = layout, list(arrays), list(integers), list(floats)
        self.present: list[bool] = []  # for each output, whether it is not null

    def rebuild(self, arrays: Sequence[Any]) -> Any:
        """The inputs, the output shapes and the launch, with these in place of the arrays."""
        integers = iter(self.integers)
        sources = {"a": iter(arrays), "i": integers, "b": map(bool, integers), "f": iter(self.floats)}
        return _fill(_parse(self.layout.partition("|")[0]), sources)

    @property
    def marks(self) -> dict[str, list[int]]:
        marks: dict[str, list[int]] = _parse(self.layout.partition("|")[2] or "{}")
        return marks

    def marked(self, **marks: Sequence[int]) -> Flat:
        kept = {name: indices for name, indices in sorted({**self.marks, **marks}.items()) if indices}
        layout = self.layout.partition("|")[0] + (f"|{json.dumps(kept)}" if kept else "")
        return Flat(layout, self.arrays, self.integers, self.floats)

    def arrange(self, results: Sequence[Any]) -> Any:
        """What the caller gets: the one output or a tuple of them, with None for each that is null."""
        if self.present == [True]:
            return results[0]
        outputs = [results[sum(self.present[:at])] if present else None for at, present in enumerate(self.present)]
        return outputs[0] if len(outputs) == 1 else tuple(outputs)


_parse = functools.lru_cache(1024)(json.loads)


def _fill(node: Any, sources: Mapping[str, Iterator[Any]]) -> Any:
    if type(node) is list:
        return [next(sources[item]) if type(item) is str else _fill(item, sources) for item in node]
    return node and dict(zip(node, _fill(list(node.values()), sources), strict=True))


def _one_thread(_: object) -> tuple[int, int]:
    return 1, 1


def _take_field(path: str, value: Any, keys: Sequence[Any], is_input: bool) -> tuple[Any, Any]:
    """A struct's value with None for a field, which need be there only if it is an input; and that field's value."""
    if not keys:
        return None, value
    key, is_index = keys[0], isinstance(keys[0], int)
    if value is not None and not isinstance(value, (tuple, list) if is_index else dict):
        raise ArgumentError(f"'{path}' is an output, so it must lie in a {'tuple' if is_index else 'dict'}")
    items = {} if value is None else dict(enumerate(value)) if is_index else dict(value)
    if is_input and key not in items:
        raise ArgumentError(f"'{path}' is \"inout\", so the call must give it")
    items[key], field = _take_field(path, items.get(key), keys[1:], is_input)
    return [items.get(at) for at in range(max(items) + 1)] if is_index else items, field


class Interface:
    """`integers` and `arrays` are the framework's types: those that stand for an int, and those of its arrays."""

    def __init__(
        self,
        target: Callee,
        outputs: Outputs,
        launch: Callback | None,
        integers: tuple[type, ...],
        arrays: tuple[type, ...],
    ) -> None:
        self.name, names = target.name, target.parameter_names
        if target.kind != "kernel" and launch not in (None, _one_thread):
            raise ArgumentError(
                f"{self.name} is not a kernel, so it takes no launch. To apply a function of scalars to arrays, "
                "use rg.elementwise"
            )
        launch = launch if target.kind == "kernel" else _one_thread
        if not isinstance(outputs, Mapping) or not outputs:
            raise ArgumentError(f'outputs needs a dict such as {{"y": lambda a: a.x.shape}}, got {outputs!r:.80}')
        for name, how in outputs.items():
            if name not in names:
                raise ArgumentError(f"{self.name} has no parameter '{name}'{suggestion(str(name), names)}")
            if not (callable(how) or (isinstance(how, str) and how == "inout")):
                raise ArgumentError(
                    f"outputs['{name}'] needs a function that gives a shape, or \"inout\", got {how!r:.80}"
                )
        if not callable(launch):
            raise ArgumentError(f"launch needs a function such as lambda a: (grid, block), got {launch!r:.80}")
        self.output_names = [name for name in names if name in outputs]
        self.shapes = {name: how for name in self.output_names if callable(how := outputs[name])}
        self.input_names = [name for name in names if name not in self.shapes]
        self.outputs, self.launch, self.integer_types, self.array_types = dict(outputs), launch, integers, arrays
        self.fields = {name: keys for name in self.output_names if (keys := split_path(name))[1:]}
        self.asked_names = [name for name in self.input_names if name not in self.fields]  # what a caller passes
        for name, ctype in target.fixed.signature.parameters if target.fixed and self.fields else ():
            paths = [split_path(leaf.path) for leaf in leaves(ctype, name)]
            fresh = [keys for field, keys in self.fields.items() if field in self.shapes and keys[0] == name]
            if fresh and all(any(path[: len(keys)] == keys for keys in fresh) for path in paths):
                self.asked_names.remove(name)

    def like(self, target: Callee, outputs: Outputs) -> Interface:
        return Interface(target, outputs, self.launch, self.integer_types, self.array_types)

    def ask(self, inputs: Inputs) -> list[Any]:
        """What the callbacks give: each shape, and then the launch."""
        return [callback(inputs) for callback in (*self.shapes.values(), self.launch)]

    def flatten(
        self,
        args: Sequence[Any],
        keywords: Mapping[str, Any],
        variables: Sequence[Any] = (),
        answers: Sequence[Any] | None = None,
    ) -> Flat:
        """`variables` are more arrays, for a function that takes those after its own parameters."""
        names = self.asked_names
        values = {names[at]: args[at] for at in range(min(len(args), len(names)))}
        for name in keywords:
            if name in names:
                values[name] = keywords[name]
        if not len(values) == len(names) == len(args) + len(keywords):
            given = f"{len(args)}{''.join(f' and {name}=' for name in keywords)}"
            raise ArgumentError(f"{self.name} takes {len(names)} inputs ({', '.join(names)}), got {given}")
        answers = answers or self.ask(Inputs(values))
        shapes, launch = {name: answers[at] for at, name in enumerate(self.shapes)}, answers[-1]
        for name, keys in self.fields.items():
            values[keys[0]], values[name] = _take_field(name, values.get(keys[0]), keys[1:], name not in self.shapes)
        return self.pack(values, shapes, launch, variables)

    def pack(
        self, inputs: Mapping[str, Any], shapes: Mapping[str, Any], launch: Any, variables: Sequence[Any] = ()
    ) -> Flat:
        flat = Flat("", (), (), ())
        given = ",".join([self._add(flat, name, inputs[name]) for name in self.input_names] + ['"a"'] * len(variables))
        flat.arrays += variables
        extents = ",".join([self._add_shape(flat, name, shapes[name]) for name in self.shapes])
        flat.layout = f"[[{given}],[{extents}],{self._add_launch(flat, launch)}]"
        flat.present = [(shapes if name in shapes else inputs)[name] is not None for name in self.output_names]
        return flat

    def _add(self, flat: Flat, name: str, value: Any) -> str:
        if isinstance(value, self.array_types):
            flat.arrays.append(value)
            return '"a"'
        if isinstance(value, bool):
            flat.integers.append(int(value))
            return '"b"'
        if isinstance(value, self.integer_types):
            flat.integers.append(value)
            return '"i"'
        if isinstance(value, float):
            flat.floats.append(float(value))
            return '"f"'
        if value is None:
            return "null"
        if isinstance(value, complex):
            return self._add(flat, name, (value.real, value.imag))
        if isinstance(value, (tuple, list)):
            return "[" + ",".join([self._add(flat, name, item) for item in value]) + "]"
        if isinstance(value, dict) and all(isinstance(key, str) and key.isidentifier() for key in value):
            return "{" + ",".join([f'"{key}":{self._add(flat, name, item)}' for key, item in value.items()]) + "}"
        if getattr(value, "shape", None) == () and hasattr(value, "item"):
            return self._add(flat, name, value.item())
        raise ArgumentError(
            f"'{name}' needs a {self.array_types[0].__name__}, a number, None, or a tuple or dict of them, "
            f"got a {type(value).__name__}"
        )

    def _add_extents(self, flat: Flat, given: Any) -> str:
        """Empty unless `given` is one count or several."""
        extents = given if isinstance(given, (tuple, list)) else [given]
        for extent in extents:
            try:
                count = extent if isinstance(extent, self.integer_types) else operator.index(extent)
            except TypeError:
                return ""
            if isinstance(count, bool) or count < 0:  # type: ignore[operator]
                return ""
            flat.integers.append(count)
        return "[" + ",".join(['"i"'] * len(extents)) + "]"

    def _add_shape(self, flat: Flat, name: str, shape: Any) -> str:
        layout = "null" if shape is None else self._add_extents(flat, shape)
        if not layout:
            raise ArgumentError(f"the callback of outputs['{name}'] must give a shape or None, {_got(shape)}")
        return layout

    def _add_launch(self, flat: Flat, launch: Any) -> str:
        if isinstance(launch, (tuple, list)) and len(launch) in (2, 3):
            parts = [self._add_extents(flat, part) for part in (*launch, 0)[:3]]
            if all(parts) and parts[2] == '["i"]':
                return "[" + ",".join(parts) + "]"
        raise ArgumentError(f"the launch callback must give (grid, block) or (grid, block, shared_mem), {_got(launch)}")


def _got(value: object) -> str:
    text = repr(value)
    advice = ". Under jax.jit, make the integers that it uses static" if "Tracer" in text else ""
    return f"of integers that are not negative, got {text:.120}{advice}"
