"""Loading a mixture of experts without holding its weights twice."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

from safetensors import safe_open

from interp.models.fields import MIXTURE_SWITCHES

_PATCHING = threading.Lock()


@contextmanager
def experts_read_in_turn(settings: Any) -> Iterator[None]:
    """Transformers maps a checkpoint into memory, and copies each layer's experts into one tensor.

    The mapped pages then stay beside their copies, and it has no option for that. So here it reads each tensor from
    the file as it needs it. Other models keep the map, whose pages are the weights themselves.
    """
    text = settings.get_text_config()
    if not any(getattr(text, field, None) for field in MIXTURE_SWITCHES):
        yield
        return
    with (
        _PATCHING,
        patch("transformers.modeling_utils.safe_open", _unmapped, create=True),
        patch.dict(os.environ, HF_DEACTIVATE_ASYNC_LOAD="1"),  # or its threads read far ahead of the copying
    ):
        yield


def _unmapped(*arguments: Any, **options: Any) -> Any:
    """Transformers names a backend only where safetensors is new enough to have a choice."""
    if "backend" in options:
        options["backend"] = "pread"
    return safe_open(*arguments, **options)
