"""Running a model yourself, with some of it ablated."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

from interp.data.batch import Batch
from interp.edits.edit import Edit
from interp.edits.operations import Mean, Zero
from interp.edits.positions import Positions, from_end
from interp.errors import InputError, require_choice
from interp.measure.edited import editing
from interp.models.model import AnyModel
from interp.models.sites import Names


@contextmanager
def ablated(
    model: AnyModel,
    components: Names,
    *,
    method: Literal["mean", "zero"] = "mean",
    reference: Batch | None = None,
    positions: Positions = None,
) -> Iterator[AnyModel]:
    """Ablate some components in every call of the model inside a `with` block.

    Args:
        model: The model to ablate.
        components: Names such as `"L9H6,L3.mlp"`.
        method: `"mean"` or `"zero"`.
        reference: The examples that `"mean"` averages over.
        positions: By default, every token. Negative ones count back from the newest token of each call, so while
            generating, -1 is each new token in turn. In `edited`, it stays the prompt's last.

    Returns:
        A context manager.
    """
    require_choice("method", method, ("mean", "zero"))
    if (method == "mean") != (reference is not None):
        raise InputError("pass reference=EXAMPLES to average over for mean ablation, or method='zero' without it")
    edit = Edit(components, Zero() if reference is None else Mean(reference), positions)
    # A mean at every token is lined up at the prompt's end, which must then stay where it is.
    with editing(model, [edit], moving_end=bool(from_end(edit.positions))):
        yield model
