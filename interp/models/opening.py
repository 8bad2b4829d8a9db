"""The one door by which a model comes in."""

from interp.models.adapters.kinds import adapter_for
from interp.models.adapters.unwrapping import unwrapped
from interp.models.adapters.users_model import is_users_own, open_twin
from interp.models.model import AnyModel, Model
from interp.models.token_names import named_codec


def open_model(given: AnyModel) -> Model:
    """Every public function passes its model through here first. One that is open already comes back as it is."""
    if isinstance(given, Model):
        return given
    names = getattr(given, "token_names", None)
    given = unwrapped(given)
    model = open_twin(given) if is_users_own(given) else adapter_for(given)
    if names is not None:
        model.codec = named_codec(names, model.codec, model.config)
    return model
