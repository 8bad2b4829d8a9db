"""Examples checked against the model that will read them."""

from interp.data import Batch
from interp.lens import Model
from interp.lens.describe import describe


def for_model(batch: Batch, model: Model) -> Batch:
    """The examples as this model should read them. Every analysis passes its examples through here first."""
    batch.check_fits(describe(model))
    return batch
