"""A pretend CUDA device, so that the CUDA path runs where there is none.

Its tensors compute on the CPU but keep CUDA's rules: they mix with no CPU tensor but a scalar or an index, NumPy cannot
read them, and each call that would wait for the device is noted. It says nothing of CUDA's kernels, memory or speed.
"""

from contextlib import contextmanager
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

CUDA = torch.device("cuda", 0)
_WAITING = {"item", "tolist", "cpu", "nonzero", "unique", "equal", "__bool__", "__int__", "__float__", "__index__"}
_INDEXING = {"__getitem__", "__setitem__", "index_put", "index_put_"}
_CROSSING = {"copy_", "view_as", "expand_as", "_has_compatible_shallow_copy_type"}


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl


def _moved(tensor, there):
    if isinstance(tensor, OnDevice) == there:
        return tensor
    return tensor.clone().as_subclass(OnDevice if there else torch.Tensor)


def _claimed(tensor):
    return tensor if isinstance(tensor, OnDevice) else tensor.as_subclass(OnDevice)


class Rules(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.waits = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        there = any(isinstance(tensor, OnDevice) for tensor in tensors)
        if name == "to":
            return self._to(*args, **kwargs)
        if kwargs.get("device") is not None and name != "_parse_to":
            made = function(*args, **kwargs | {"device": "cpu"})
            return _moved(made, torch.device(kwargs["device"]).type == "cuda")
        if not there:
            return function(*args, **kwargs)
        if name == "__get__" and (fixed := {"device": CUDA, "is_cuda": True}.get(function.__self__.__name__)):
            return fixed
        if name in ("numpy", "__array__"):
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        masks = name in _INDEXING and any(t.dtype == torch.bool for t in tree_leaves(args[1]) if torch.is_tensor(t))
        self.waits += [name] if name in _WAITING or masks else []
        if name == "cpu":
            return _moved(args[0], False)
        if name == "register_hook":
            return function(args[0], lambda gradient: self._hooked(args[1], gradient))
        self._check(name, args, tensors)
        result = function(*args, **kwargs)
        stays = name in _CROSSING and not isinstance(args[0], OnDevice)
        return result if stays else tree_map_only(torch.Tensor, _claimed, result)

    def _hooked(self, hook, gradient):
        gradient = _claimed(gradient)
        with self:
            return hook(gradient)

    def _to(self, tensor, *args, **kwargs):
        copy = kwargs.pop("copy", False)
        device, dtype, *_ = torch._C._nn._parse_to(*args, **kwargs)
        there = isinstance(tensor, OnDevice) if device is None else device.type == "cuda"
        if args and torch.is_tensor(args[0]):
            there = isinstance(args[0], OnDevice)
        self.waits += ["to"] if isinstance(tensor, OnDevice) and not there else []
        return _moved(tensor.to(dtype or tensor.dtype, copy=copy), there)

    def _check(self, name, args, tensors):
        if name in _CROSSING:
            return
        if name in _INDEXING and isinstance(args[0], OnDevice):  # its indices, and what is assigned, may be anywhere
            return
        if any(tensor.ndim and not isinstance(tensor, OnDevice) for tensor in tensors):
            raise RuntimeError(f"{name}: expected all tensors to be on the same device, but found cuda:0 and cpu")


@contextmanager
def pretend_gpu(free_bytes=2**33):
    """Gives the list of the calls that waited, which grows."""
    memory = {"mem_get_info": lambda _: (free_bytes, 2**34), "memory_reserved": lambda _: 0}
    torch.__future__.set_overwrite_module_params_on_conversion(True)
    try:
        with mock.patch.multiple(torch.cuda, **memory, memory_allocated=lambda _: 0), Rules() as rules:
            yield rules.waits
    finally:
        torch.__future__.set_overwrite_module_params_on_conversion(False)
