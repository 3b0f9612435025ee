"""A call of an extension's function from Python."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from retrograde.errors import ArgumentError, Error, SourceError
from retrograde.frameworks.torch.extension.cxx import FailedCheck, Stopped
from retrograde.frameworks.torch.extension.devices import HOST, apparent, place_call, running
from retrograde.frameworks.torch.extension.files import place_of
from retrograde.frameworks.torch.extension.passing import Handles, converter, require_returnable, to_python
from retrograde.frameworks.torch.extension.repeats import Repeat
from retrograde.frameworks.torch.extension.tensors import Storage, laid_out, memory_of
from retrograde.frameworks.torch.operators import explain_launch
from retrograde.frameworks.torch.warm import signature
from retrograde.frameworks.tracing import is_traced
from retrograde.frontend.wrappers.records import Prototype
from retrograde.runtime.memo import Memo

# What Python and PyTorch raise where C++ would throw, or where it would do anything at all.
_FAILURES = RuntimeError, NotImplementedError, IndexError, ValueError, TypeError, ZeroDivisionError, OverflowError
_native: Any = torch._C


class Overload:
    def __init__(
        self, name: str, function: Callable[..., Any], prototype: Prototype, defaults: Mapping[str, Any]
    ) -> None:
        self.name, self.function, self.prototype = name, function, prototype
        self.defaults = defaults
        pairs = zip(prototype.names, prototype.parameters, strict=True)
        self._converters = [converter(f"'{parameter}' of {name}", passing) for parameter, passing in pairs]
        self._copied: set[int] = set()  # the tensors, by their order, that it has been seen to read and then overwrite
        self._is_checked = False

    def bind(self, args: Sequence[Any], keywords: Mapping[str, Any]) -> tuple[list[Any], Handles]:
        names = self.prototype.names
        if keywords or len(args) != len(names):
            rest = {**self.defaults, **keywords}
            unknown = [name for name in keywords if name not in names[len(args) :]]
            if len(args) > len(names) or unknown or any(name not in rest for name in names[len(args) :]):
                given = f"{len(args)}{''.join(f' and {name}=' for name in keywords)}"
                raise ArgumentError(f"{self.name} takes {len(names)} arguments ({', '.join(names)}), got {given}")
            args = [*args, *(rest[name] for name in names[len(args) :])]
        handles: Handles = {}
        return [convert(value, handles) for convert, value in zip(self._converters, args, strict=True)], handles

    def run(
        self, args: Sequence[Any], keywords: Mapping[str, Any], record: Callable[[Repeat], object] | None = None
    ) -> Any:
        """`record` gets the call's `Repeat`, if it has one."""
        if not self._is_checked:
            require_returnable(self.name, self.prototype.result)
            self._is_checked = True
        try:
            return self._run(args, keywords, True, record)
        except Stopped as refused:
            if running.stand_in == HOST:  # the function may be one for CPU tensors
                with contextlib.suppress(Error):
                    return self._run(args, keywords, False, None)
            raise refused

    def _run(
        self,
        args: Sequence[Any],
        keywords: Mapping[str, Any],
        pretends: bool,
        record: Callable[[Repeat], object] | None,
    ) -> Any:
        while True:
            values, handles = self.bind(args, keywords)
            given = [handle.storage for handle in handles.values()]
            repeat = running.repeat = Repeat(given) if record else None
            try:
                result = self._evaluate(values, given, pretends)
            finally:
                running.repeat = None
            storages = [handle.storage for handle in handles.values()]  # `resize_` gives a handle another
            written = [storage for storage in storages if storage.is_written]
            if not written or not self._must_start_again(storages):
                break
        if record and repeat and repeat.is_faithful and storages == given and not running.variables:
            repeat.finish(to_python(result, self.prototype.result, repeat.returned), given)
            if repeat.is_faithful:
                record(repeat)
        for variable, storage in running.variables.items():
            variable.keep(storage)
        if written:
            self._write_back(written, storages)
        return to_python(result, self.prototype.result)

    def rehearse(self, args: Sequence[Any], keywords: Mapping[str, Any]) -> None:
        values, handles = self.bind(args, keywords)
        self._evaluate(values, [handle.storage for handle in handles.values()], pretends=True)

    def _evaluate(self, values: list[Any], storages: list[Storage], pretends: bool) -> Any:
        place_call([storage.value for storage in storages], pretends)
        running.variables = {}
        is_transformed = _native._are_functorch_transforms_active()
        for at, storage in enumerate(storages):
            storage.device = apparent(storage.value)
            if is_transformed and _native._functorch.is_batchedtensor(storage.value):
                storage.value = storage.value.contiguous()  # its strides are not those of the item that a kernel gets
            if at in self._copied and torch.is_grad_enabled():
                storage.value = laid_out(memory_of(storage.value).clone(), storage.value)
        try:
            return self.function(*values)
        except SourceError as error:
            raise SourceError(error.span or place_of(error), error.cause, error.advice) from None
        except (ArgumentError, *_FAILURES) as error:
            if type(error) not in (ArgumentError, FailedCheck, Stopped, *_FAILURES):  # out of memory, or a tracer's own
                raise
            cause = "this divides by zero" if type(error) is ZeroDivisionError else str(error)
            located = (Stopped if type(error) is Stopped else FailedCheck)(str(SourceError(place_of(error), cause)))
            raise located from (None if isinstance(error, ArgumentError) else error)

    def _must_start_again(self, storages: list[Storage]) -> bool:
        """Autograd may have kept an argument that is now to be overwritten. Nothing has been written yet."""
        spoilt = {at for at, storage in enumerate(storages) if storage.is_written and storage.is_exposed}
        if not spoilt - self._copied or not torch.is_grad_enabled():
            return False
        self._copied |= spoilt
        return True

    def _write_back(self, written: list[Storage], storages: list[Storage]) -> None:
        for storage in written:
            target = storage.argument
            assert target is not None
            base = target if target._base is None else target._base
            if base.is_leaf and base.requires_grad and torch.is_grad_enabled():
                raise ArgumentError(
                    f"{self.name} writes to a tensor that is a leaf and requires a gradient: pass a clone of it, or "
                    "call under torch.no_grad()"
                )
            if not is_traced(_native) and any(
                other is not storage and _overlap(target, other.argument) for other in storages
            ):
                raise ArgumentError(
                    f"{self.name} writes to a tensor that overlaps another argument: pass the very same tensor for "
                    "both, or a clone"
                )
        for storage, value in [(storage, storage.read()) for storage in written]:
            target = storage.argument
            assert target is not None
            storage.value = (target if target.shape == value.shape else target.resize_(value.shape)).copy_(value)


def _overlap(a: Tensor, b: Any) -> bool:
    if a.is_meta or not _native._is_alias_of(a, b):
        return False

    def outline(tensor: Tensor) -> Any:
        """An array at the same addresses, which is never read."""
        size = tensor.element_size()
        interface = {"data": (tensor.data_ptr() or 1, True), "shape": tuple(tensor.shape), "typestr": f"|V{size}"}
        interface |= {"strides": tuple(size * stride for stride in tensor.stride()), "version": 3}  # type: ignore[dict-item]
        return np.asarray(type("Outline", (), {"__array_interface__": interface})())

    return bool(np.shares_memory(outline(a), outline(b)))


functions: weakref.WeakValueDictionary[str, BoundFunction] = weakref.WeakValueDictionary()


class BoundFunction:
    """A function of an extension."""

    def __init__(self, owner: Any, name: str, key: str) -> None:
        self._owner, self.__name__, self._key = owner, name, key
        self.overloads: list[Overload] = []
        self._repeats = Memo[Repeat | bool](256)  # or else whether to record the next such call
        functions[key] = self

    def __repr__(self) -> str:
        return f"<extension function {self.__name__}({', '.join(self.overloads[0].prototype.names)})>"

    def __call__(self, /, *args: Any, **keywords: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            from retrograde.frameworks.torch.extension.dynamo import call_in_graph

            return call_in_graph(self._key, *args, **keywords)
        record = None
        if not keywords and (given := signature(args)):
            key = (*given.key, *map(float.hex, given.floats), torch.get_default_dtype())
            repeat = self._repeats.get(key)
            if type(repeat) is Repeat and repeat.fits(given.tensors):
                return repeat(given.tensors)
            if repeat is None:  # not yet, so that a float that changes at every call costs no recording
                self._repeats.keep(key, True)
            elif repeat is True and len(set(map(id, given.tensors))) == len(given.tensors):
                self._repeats.keep(key, False)
                record = functools.partial(self._repeats.keep, key)
        return self._overload_for(args, keywords).run(args, keywords, record)

    def explain(self, /, *args: Any, profile: bool = False, **keywords: Any) -> str:
        """What the backward pass of each launch in this call does. It writes to no argument."""
        texts: list[str] = []
        running.observer = lambda call, arrays: texts.append(explain_launch(call, arrays, profile))
        try:
            self._overload_for(args, keywords).rehearse(args, keywords)
        finally:
            running.observer = None
        launches = [f"Launch {at} of {len(texts)}\n{text}" for at, text in enumerate(texts, 1)]
        return "\n\n".join(launches) or "This call launches nothing."

    def _overload_for(self, args: Sequence[Any], keywords: Mapping[str, Any]) -> Overload:
        for overload in self.overloads[:-1]:
            try:
                overload.bind(args, keywords)
            except ArgumentError:
                continue
            return overload
        return self.overloads[-1]

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self._owner, self.__name__)

    def __deepcopy__(self, _: object) -> BoundFunction:
        return self
