"""The shape of any model."""

from interp.models.config import Config
from interp.models.model import AnyModel
from interp.models.opening import open_model


def describe(model: AnyModel) -> Config:
    return open_model(model).config
