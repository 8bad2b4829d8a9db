"""`L9H6.result`: a head's output in the residual stream. It can be read, and is edited as the head's `z`."""

import re

from interp.errors import InputError
from interp.measure.decomposition import Readout
from interp.models.model import Model

_RESULT = re.compile(r"(.*\d)\.result", re.IGNORECASE)


def is_result(name: str) -> bool:
    return _RESULT.fullmatch(name) is not None


def recorded_as(name: str) -> str:
    """The activation that has to be recorded for this name."""
    match = _RESULT.fullmatch(name)
    return f"{match[1]}.z" if match else name


def readout_of_heads(model: Model) -> Readout:
    try:
        return Readout.of(model)
    except InputError as error:
        reason = model.obstacle("attribution") or "its weights are kept in another form"
        raise InputError(
            f"what a head adds to this model's stream cannot be worked out: {reason}. L0H0 is a head's output before "
            "W_O, and L0.attn what all a layer's heads add"
        ) from error
