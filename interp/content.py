"""A hash of all that some values hold, to tell whether work that was saved is the work that is asked for now."""

import copyreg
import dataclasses
import dis
import sys
from collections.abc import Callable, Iterator, Mapping, Set
from contextlib import suppress
from functools import cache, cached_property, partial
from pathlib import Path, PurePath
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import pandas as pd
import torch
import xxhash

from interp.files import versions

_OUR_PACKAGES = ("analyses", "headwise", "interp", "tasks")
_PLAIN = (type(None), bool, int, float, complex, str, range, type(...), torch.dtype, torch.device)


class UnreadableContent(Exception):
    """Something keeps its state out of sight, so that nothing can be said to be the same as it."""


def content_hash(*values: object, stand_in: Callable[[object], object] = lambda value: value) -> str:
    """The same, in any process, for values with the same content.

    It reads tensors, tables, containers, objects and functions, with all that they hold or close over. A dataclass
    field named `_like_this` and a `cached_property` are caches, and are left out, as is the order of a mapping. The
    user's classes are read too, and the globals that the user's functions name. For ours, see `our_code`.

    `stand_in` may give something to read in place of any object.
    """
    return _Hasher(stand_in).digest(values).hex()


@cache
def our_code() -> str:
    """Changes with any of Headwise's source, and with the versions of the libraries that do its arithmetic."""
    root = Path(__file__).resolve().parents[1]
    paths = sorted(path for package in _OUR_PACKAGES for path in (root / package).rglob("*.py"))
    return content_hash(versions(), [path.read_bytes() for path in paths])


class _Hasher:
    def __init__(self, stand_in: Callable[[object], object]) -> None:
        self._stand_in = stand_in
        self._read: dict[int, tuple[object, bytes]] = {}
        """By id. Each object is held, so that no other can take its id."""

    def digest(self, value: object) -> bytes:
        if type(value) in _PLAIN:
            return xxhash.xxh3_128_digest(ascii(value).encode())
        if id(value) not in self._read:
            self._read[id(value)] = (value, b"holds itself")
            self._read[id(value)] = (value, self._digest_of_parts(self._stand_in(value)))
        return self._read[id(value)][1]

    def _digest_of_parts(self, value: Any) -> bytes:
        total = xxhash.xxh3_128(self.digest(type(value).__qualname__))
        if type(value) in _PLAIN:
            total.update(self.digest(value))
        elif isinstance(value, bytes | bytearray):
            total.update(value)
        elif isinstance(value, torch.Tensor):
            total.update(self.digest((value.dtype, tuple(value.shape))))
            flat = value.detach().cpu().flatten()
            if flat.stride() != (1,):
                flat = flat.clone(memory_format=torch.contiguous_format)
            total.update(flat.view(torch.uint8).numpy().data)
        elif isinstance(value, Set | Mapping):  # a mapping that was filled from a set has another order in each process
            members = value.items() if isinstance(value, Mapping) else value
            total.update(b"".join(sorted(map(self.digest, members))))
        else:
            for part in _parts(value):
                total.update(self.digest(part))
        return total.digest()


def _parts(value: Any) -> Iterator[object]:
    if isinstance(value, list | tuple):
        yield from value
    elif isinstance(value, np.ndarray | np.generic):
        yield str(value.dtype), value.shape
        yield value.tolist() if value.dtype.hasobject else value.tobytes()
    elif isinstance(value, pd.DataFrame):
        yield from value.items()
    elif isinstance(value, pd.Series):
        yield str(value.dtype), value.index.to_numpy(), value.to_numpy()
    elif isinstance(value, PurePath):
        yield str(value)
    elif isinstance(value, type):
        yield from _class_parts(value)
    elif callable(value) or isinstance(value, CodeType | ModuleType | property | cached_property | classmethod):
        yield from _code_parts(value)
    else:
        yield from _object_parts(value)


def _object_parts(value: Any) -> Iterator[object]:
    kind = type(value)
    if dataclasses.is_dataclass(value):
        yield kind
        yield {each.name: getattr(value, each.name) for each in dataclasses.fields(value) if each.name[0] != "_"}
        return
    try:  # as `copy` takes an object apart
        reduced = copyreg.dispatch_table[kind](value) if kind in copyreg.dispatch_table else value.__reduce_ex__(4)
    except Exception as error:
        raise UnreadableContent(f"cannot read what a {kind.__name__} holds") from error
    for part in reduced:
        if isinstance(part, dict):
            yield {key: item for key, item in part.items() if not _is_cached_property(kind, key)}
        else:
            yield list(part) if isinstance(part, Iterator) else part


def _is_cached_property(kind: type, name: object) -> bool:
    return isinstance(getattr(kind, str(name), None), cached_property)


def _class_parts(kind: type) -> Iterator[object]:
    yield kind.__qualname__
    if not _is_users(kind.__module__):
        yield kind.__module__
        return
    yield kind.__bases__
    for name, member in vars(kind).items():
        is_bookkeeping = name.startswith(("__", "_abc_")) and not isinstance(member, FunctionType)
        if not is_bookkeeping:
            yield name, member


def _code_parts(value: Any) -> Iterator[object]:
    if isinstance(value, FunctionType):
        yield from _function_parts(value)
    elif isinstance(value, CodeType):  # without its file and lines, which change no result
        yield value.co_code, value.co_consts, value.co_names, value.co_varnames, value.co_exceptiontable
    elif isinstance(value, MethodType):
        yield value.__func__, value.__self__
    elif isinstance(value, partial):
        yield value.func, value.args, value.keywords
    elif isinstance(value, property):
        yield value.fget
    elif isinstance(value, cached_property):
        yield value.func
    elif hasattr(value, "__wrapped__"):
        yield value.__wrapped__
    elif isinstance(value, ModuleType):
        yield value.__name__
    elif isinstance(value, BuiltinFunctionType):
        yield value.__module__, value.__qualname__, value.__self__
    else:
        yield from _object_parts(value)


def _function_parts(function: FunctionType) -> Iterator[object]:
    yield function.__qualname__, function.__defaults__, function.__kwdefaults__
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # a variable that has no value yet
            yield cell.cell_contents
    yield function.__code__
    if _is_users(function.__globals__.get("__name__")):
        yield from _named_globals(function)


def _named_globals(function: FunctionType) -> Iterator[object]:
    """Of a module of the user's, the members that the function names."""
    instructions = list(_instructions(function.__code__))
    attributes = dict.fromkeys(each.argval for each in instructions if each.opcode in dis.hasname)
    loaded = dict.fromkeys(each.argval for each in instructions if each.opname == "LOAD_GLOBAL")
    waiting = [function.__globals__.get(name) for name in loaded]
    opened = set()
    while waiting:
        value = waiting.pop()
        yield value
        if isinstance(value, ModuleType) and _is_users(value.__name__) and value not in opened:
            opened.add(value)
            waiting += [vars(value).get(name) for name in attributes]


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


def _is_users(module: str | None) -> bool:
    """Whether a module is neither Python's, nor ours, nor installed among the libraries."""
    package = str(module).partition(".")[0]
    if package in _OUR_PACKAGES or package in sys.stdlib_module_names:
        return False
    file = getattr(sys.modules.get(package), "__file__", None) or ""
    return not {"site-packages", "dist-packages"} & set(PurePath(file).parts)
