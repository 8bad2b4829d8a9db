"""The fields of a Hugging Face config that the installed code cannot read, such as a fine-tuning tool leaves behind."""

import copy
import inspect
import re
from collections.abc import Iterable
from functools import cache
from importlib import import_module
from typing import Any

from torch import nn

_SHARED_CODE = (
    "transformers.cache_utils",
    "transformers.configuration_utils",
    "transformers.masking_utils",
    "transformers.modeling_rope_utils",
)
"""A model hands its whole config to these."""
_NOT_MODEL_CODE = ("torch", "transformer_lens", "interp")
_READS = re.compile(
    r"""
      (?:config|cfg) (?:\([^()]*\))? \.(?=(\w+))      # config.name, or get_text_config().name
    | attr\( \s* [^,]+ , \s* ["'](\w+)["']            # getattr(config, "name"), or hasattr
    | (?:\.get\( | \.pop\( | \[) \s* ["'](\w+)["']    # of a field that is a dict
    | ["'](\w+)["'] \s+ (?:not\s+)? in \b
    """,
    re.VERBOSE,
)
_OWN_ATTRIBUTES = re.compile(r"self\.(\w+)")


def stray_fields(model: Any, names: Iterable[str]) -> set[str]:
    """Those of `names` that the config's class does not declare, and that the model's source never reads.

    It errs towards keeping a field: a mention in a comment counts, and with source that cannot be had, none is stray.
    """
    kinds = {type(model.config), type(model.config.get_text_config())}
    undeclared = {name for name in names if not any(_is_declared(kind, name) for kind in kinds)}
    try:
        read = [_read_in(module) for module in _code_of(model)]
        read += [_attributes_in(kind.__module__) for kind in kinds]
    except (OSError, TypeError, ImportError):  # as for a class that was defined in a notebook
        return set()
    return undeclared.difference(*read)


def config_without_strays(model: Any) -> Any:
    """A copy. TransformerLens looks for every family's fields in any config."""
    config = copy.deepcopy(model.config)
    for part in (config, config.get_text_config()):
        public = [name for name in vars(part) if not name.startswith("_")]
        for name in stray_fields(model, public):
            delattr(part, name)
    return config


def _is_declared(kind: Any, name: str) -> bool:
    return hasattr(kind, name) or name in kind.attribute_map.values()


def _code_of(model: nn.Module) -> set[str]:
    """The Python modules that define the model's parts."""
    kinds = {type(part) for part in model.modules()}
    defining = {base.__module__ for kind in kinds for base in kind.__mro__ if issubclass(base, nn.Module)}
    return {name for name in defining if name.partition(".")[0] not in _NOT_MODEL_CODE}.union(_SHARED_CODE)


@cache
def _read_in(module: str) -> frozenset[str]:
    source = inspect.getsource(import_module(module))
    return frozenset("".join(groups) for groups in _READS.findall(source))


@cache
def _attributes_in(module: str) -> frozenset[str]:
    """A config works some fields out from others."""
    source = inspect.getsource(import_module(module))
    return _read_in(module).union(_OWN_ATTRIBUTES.findall(source))
