"""Puts arrays on the device, between margins that nothing may write to."""

import numpy as np

from fuzz.case import holds_reals
from fuzz.problem import Wrong

_MARGIN_VALUE = 96  # every type holds it exactly


class Memory:
    def __init__(self, case, device):
        self.case, self.device, self.wholes = case, device, []
        self.margin = 16 + (case.seed % 8 == 0 and "alignas" not in case.text)  # an odd one misaligns the arrays

    def put(self, name, array, poisoned=False):
        """`array` in the type of the parameter `name`. NaN margins show a stray read, but would hide a stray add."""
        if not isinstance(array, np.ndarray):
            return array
        margin = np.full(self.margin, np.nan if poisoned else _MARGIN_VALUE, array.dtype)
        whole, narrow = np.concatenate([margin, array, margin]), "narrow" in self.case.parameters[name]
        if self.device != "cpu":
            import torch

            whole = torch.from_numpy(whole).to(self.device, getattr(torch, self.case.narrow) if narrow else None)
        elif narrow:
            import ml_dtypes

            whole = whole.astype(getattr(ml_dtypes, self.case.narrow, np.float16))
        self.wholes += [] if poisoned else [whole]
        return whole[self.margin : -self.margin]

    def put_arguments(self, arguments):
        read_only = [name for name, type in self.case.parameters.items() if "const" in type and holds_reals(type)]
        return {name: self.put(name, array, name in read_only) for name, array in arguments.items()}

    def put_all(self, arrays):
        return {name: self.put(name, array) for name, array in arrays.items()}

    def require_margins(self):
        for whole in map(fetch, self.wholes):
            if np.any(whole[: self.margin] != _MARGIN_VALUE) or np.any(whole[-self.margin :] != _MARGIN_VALUE):
                raise Wrong("stray write", "beside an array")


def fetch(array):
    return np.ravel(array.cpu().double().numpy() if hasattr(array, "cpu") else array.astype(float))


def fetch_all(arrays):
    """Numbers that were passed by value are left out."""
    return {name: fetch(array) for name, array in arrays.items() if hasattr(array, "shape")}
