"""The one door by which a model comes in."""

from interp.models.adapters.kinds import adapter_for
from interp.models.adapters.unwrapping import unwrapped
from interp.models.adapters.users_model import is_users_own, open_twin
from interp.models.model import AnyModel, Model


def open_model(given: AnyModel) -> Model:
    """Every public function passes its model through here first. One that is open already comes back as it is."""
    if isinstance(given, Model):
        return given
    given = unwrapped(given)
    if is_users_own(given):
        return open_twin(given)
    return adapter_for(given)
