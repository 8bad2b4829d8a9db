"""Hooks as a backend: the model's own code, whatever it is. The engine's reference."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import ClassVar

from torch import Tensor

from interp.backends import gradients, resuming
from interp.backends.backend import Backend
from interp.backends.gradients import Gradients, Held, Moved, Value
from interp.backends.hooked_run import HookedRun, check_editable, check_neurons
from interp.backends.replayable import Replayable
from interp.data.batch import Batch
from interp.devices import memory_budget
from interp.edits.writes import Write
from interp.models.feed import Feed
from interp.models.model import Model
from interp.models.sites import Site


@dataclass(frozen=True, eq=False)
class Hooks(Backend):
    _editable: set[Site] = field(default_factory=set)
    name: ClassVar[str] = "hooks"

    @classmethod
    def of(cls, model: Model, reason: str | None = None) -> "Hooks":
        return cls(model, model.device, memory_budget=memory_budget(model.device), reason=reason)

    def run(
        self,
        feed: Feed,
        *,
        persistent: Sequence[Write] = (),
        record: Collection[Site] = (),
        columns: Tensor | None = None,
        will_edit: Collection[Site] = (),
    ) -> Replayable:
        self._check_editable(feed, {*will_edit, *(write.site for write in persistent)})
        return HookedRun(self.model, feed, persistent, record, columns, self.memory_budget)

    def gradients(
        self,
        feed: Feed,
        at: Collection[Site],
        columns: Tensor | None,
        value: Value,
        *,
        held: Held | None = None,
        moved: Moved | None = None,
        after: tuple[Replayable, Tensor] | None = None,
    ) -> Gradients:
        self._check_editable(feed, at)
        return gradients.on_hooks(self.model, feed, at, columns, value, held or {}, moved or {})

    def resumable(self, feed: Feed, at: Collection[Site]) -> resuming.Resume:
        self._check_editable(feed, at)
        return partial(resuming.on_hooks, self.model, feed)

    def check_readable(self, batch: Batch, read: Collection[Site]) -> None:
        check_neurons(self.model, self.feed(batch[0]), read)

    def _check_editable(self, feed: Feed, edited: Collection[Site]) -> None:
        if unchecked := {*edited} - self._editable:
            check_editable(self.model, feed, unchecked)
            self._editable.update(unchecked)
