"""Two pretend CUDA devices, so that the CUDA path runs where there is none.

Their tensors compute on the CPU but keep CUDA's rules: they mix with no tensor from elsewhere but a CPU's scalar or
index, and NumPy cannot read them. Each call that would wait for a device is noted. An upload is one of them, since a
copy from ordinary host memory ends by waiting for the device's stream. A copy from pinned memory need not wait, and is
noted apart. All this says nothing of CUDA's kernels, memory or speed.
"""

import os
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import SimpleNamespace
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

_WAITING = {"item", "tolist", "cpu", "nonzero", "unique", "equal", "__bool__", "__int__", "__float__", "__index__"}
_INDEXING = {"__getitem__", "__setitem__", "index_put", "index_put_"}
_CROSSING = {"copy_", "view_as", "expand_as", "_has_compatible_shallow_copy_type"}
_FROM_HOST = {"tensor", "as_tensor", "new_tensor"}
_TORCHS_VMAP = torch.vmap
_HALF = (torch.bfloat16, torch.float16)


class OnFirst(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl


class OnSecond(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl


_KINDS = {torch.device("cuda", 0): OnFirst, torch.device("cuda", 1): OnSecond}
_DEVICES = {kind: device for device, kind in _KINDS.items()}


def _place(tensor):
    """None for the CPU."""
    return _DEVICES.get(type(tensor))


def _named(device):
    device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    return torch.device("cuda", device.index or 0) if device.type == "cuda" else None


def _moved(tensor, place):
    return tensor if _place(tensor) == place else tensor.clone().as_subclass(_KINDS.get(place, torch.Tensor))


def _claimed(tensor, place, inputs=()):
    """A new tensor is marked in place, since autograd treats a view otherwise."""
    if _place(tensor):
        return tensor
    if any(tensor is each for each in inputs):
        return tensor.as_subclass(_KINDS[place])
    tensor.__class__ = _KINDS[place]
    return tensor


@dataclass
class Traffic:
    """The names of the calls of each kind, which grow."""

    waits: list = field(default_factory=list)
    uploads: list = field(default_factory=list)
    pinned_uploads: list = field(default_factory=list)
    tensor_core_products: list = field(default_factory=list)


class Rules(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.traffic = Traffic()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        place = next(filter(None, map(_place, tensors)), None)
        if function is torch.device and args and isinstance(args[0], int):
            return _named(args[0])
        if name == "pin_memory" and not place:
            pinned = args[0].clone()
            pinned.pretends_pinned = True
            return pinned
        if name == "to":
            return self._to(*args, **kwargs)
        if kwargs.get("device") is not None and name != "_parse_to":
            return self._made(function, args, kwargs)
        if not place:
            return function(*args, **kwargs)
        fixed = {"device": place, "is_cuda": True, "is_cpu": False}
        if name == "__get__" and function.__self__.__name__ in fixed:
            return fixed[function.__self__.__name__]
        if name in ("numpy", "__array__"):
            raise TypeError(f"can't convert {place} device type tensor to numpy")
        self._note(name, args)
        if name == "cpu":
            return _moved(args[0], None)
        if name == "register_hook":
            return function(args[0], lambda gradient: self._hooked(args[1], _claimed(gradient, place, [gradient])))
        self._check(name, args, tensors, place)
        result = self._computed(name, function, args, kwargs)
        stays = name in _CROSSING and not _place(args[0])
        return result if stays else tree_map_only(torch.Tensor, lambda tensor: _claimed(tensor, place, tensors), result)

    def _hooked(self, hook, gradient):
        with self:
            return hook(gradient)

    def _made(self, function, args, kwargs):
        place = _named(kwargs["device"])
        if place is None and torch.device(kwargs["device"]).type == "meta":
            return function(*args, **kwargs)
        made = function(*args, **kwargs | {"device": "cpu"})
        if place and function.__name__ in _FROM_HOST and not _place(made):
            self.traffic.uploads.append(function.__name__)
        return _moved(made, place)

    def _to(self, tensor, *args, **kwargs):
        copy = kwargs.pop("copy", False)
        if args and isinstance(args[0], int):
            args = (_named(args[0]), *args[1:])
        if isinstance(kwargs.get("device"), int):
            kwargs["device"] = _named(kwargs["device"])
        device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **kwargs)
        if device is not None and device.type == "meta":
            return tensor.to(device, dtype)
        place = _place(tensor) if device is None else _named(device)
        if args and torch.is_tensor(args[0]):
            place = _place(args[0])
        self.traffic.waits += ["to"] if _place(tensor) and not place else []
        if place and not _place(tensor):
            is_pinned = non_blocking and hasattr(tensor, "pretends_pinned")
            (self.traffic.pinned_uploads if is_pinned else self.traffic.uploads).append("to")
        converted = tensor.to(dtype or tensor.dtype, copy=copy)
        return _moved(converted, place)

    def _note(self, name, args):
        index = tree_leaves(args[1]) if name in _INDEXING else []
        masks = any(each.dtype == torch.bool for each in index if torch.is_tensor(each))
        self.traffic.waits += [name] if name in _WAITING or masks else []
        if name in _INDEXING:
            parts = args[1] if isinstance(args[1], tuple) else (args[1],)
            uploads = any(isinstance(part, list | range) or _is_on_host(part) for part in (*parts, *args[2:3]))
        else:
            uploads = name in _FROM_HOST or (name == "copy_" and _is_on_host(args[1]))
        self.traffic.uploads += [name] if uploads else []

    def _check(self, name, args, tensors, place):
        if name in _CROSSING:
            return
        takes_from_host = name in _INDEXING and _place(args[0])  # its indices, and what is assigned
        for tensor in tensors:
            if _place(tensor) != place and (_place(tensor) or (tensor.ndim and not takes_from_host)):
                other = _place(tensor) or "cpu"
                raise RuntimeError(f"{name}: expected all tensors to be on one device, but found {place} and {other}")

    def _computed(self, name, function, args, kwargs):
        """Where CUDA has a kernel that the CPU lacks, another stands in."""
        if name in ("mm", "bmm") and "out_dtype" in kwargs:
            return self._on_tensor_cores(function, *args, **kwargs)
        if name == "histc":
            return function(args[0].float(), *args[1:], **kwargs).to(args[0].dtype)
        return function(*args, **kwargs)

    def _on_tensor_cores(self, function, a, b, out_dtype):
        """With the conditions of torch's `_mm_dtype_out_cuda`, which has no derivative."""
        assert a.dtype == b.dtype in _HALF and out_dtype == torch.float32
        assert not (torch.is_grad_enabled() and (a.requires_grad or b.requires_grad))
        self.traffic.tensor_core_products.append(function.__name__)
        return function(a.float(), b.float())


def _is_on_host(value):
    return torch.is_tensor(value) and value.ndim > 0 and not _place(value)


def _vmap(function, *settings, **options):
    """Its wrappers hide where a tensor is, so the rules rest inside it."""

    def mapped(*tensors):
        with torch._C.DisableTorchFunction():
            result = _TORCHS_VMAP(function, *settings, **options)(*tensors)
        place = _place(tree_leaves(tensors)[0])
        return tree_map_only(torch.Tensor, lambda tensor: _moved(tensor, place), result)

    return mapped


@contextmanager
def pretend_gpu(free_bytes=2**33):
    """Gives its `Traffic`."""
    answers = {
        "mem_get_info": lambda device=None: (free_bytes, max(free_bytes, 2**34)),
        "memory_reserved": lambda device=None: 0,
        "memory_allocated": lambda device=None: 0,
        "get_device_capability": lambda device=None: (9, 0),
        "get_device_properties": lambda device=None: SimpleNamespace(memory_clock_rate=0, memory_bus_width=0),
        "is_current_stream_capturing": lambda: False,
        "device_count": lambda: len(_KINDS),
        "current_device": lambda: 0,
        "synchronize": lambda device=None: None,
    }
    one_thread = mock.patch.dict(os.environ, HF_DEACTIVATE_ASYNC_LOAD="1")  # the rules hold in this thread alone
    vmap = mock.patch.object(torch, "vmap", _vmap)
    torch.__future__.set_overwrite_module_params_on_conversion(True)
    try:
        with one_thread, vmap, mock.patch.multiple(torch.cuda, **answers), Rules() as rules:
            yield rules.traffic
    finally:
        torch.__future__.set_overwrite_module_params_on_conversion(False)
