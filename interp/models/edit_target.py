"""The module that the user will call inside `edited`, and how edits are put on it."""

from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from interp.models.adapters.kinds import adapter_for
from interp.models.adapters.own_hooks import OwnHooks
from interp.models.adapters.unwrapping import unwrapped
from interp.models.adapters.users_model import bare_twin, is_users_own, open_twin, twins_edited
from interp.models.hooks import Callback, hooked
from interp.models.model import AnyModel, Model
from interp.models.opening import open_model
from interp.models.sites import Site

Attach = Callable[[Callback], AbstractContextManager[None]]


@dataclass(frozen=True, eq=False)
class EditTarget:
    """A TransformerLens model, which is edited at its hook points."""

    module: Any

    def bare(self) -> Model:
        """To find out what can be edited."""
        return adapter_for(self.module)

    def as_analysed(self) -> Model:
        """With the user's hooks, and the edits of any enclosing `edited`."""
        return adapter_for(self.module)

    def attacher(self, bare: Model, watched: Collection[Site]) -> Attach:
        return partial(hooked, bare, watched)


class _UsersModel(EditTarget):
    """A Hugging Face model, which is edited at its own modules."""

    def bare(self) -> Model:
        return bare_twin(self.module)

    def as_analysed(self) -> Model:
        return open_twin(self.module)

    def attacher(self, bare: Model, watched: Collection[Site]) -> Attach:
        own_hooks = OwnHooks.of(self.module, bare, watched)

        @contextmanager
        def attach(callback: Callback) -> Iterator[None]:
            with own_hooks.on(self.module, callback), twins_edited(self.module, watched, callback):
                yield

        return attach


def edit_target(given: AnyModel) -> EditTarget:
    given = unwrapped(given)
    if is_users_own(given):
        return _UsersModel(given)
    return EditTarget(open_model(given).module)
