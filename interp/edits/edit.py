"""An edit as the user states it, and the same made ready for one model and its examples."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import cast

from jaxtyping import Float
from torch import Tensor

from interp.edits.lineup import Lineup
from interp.edits.operations import Function, Operation
from interp.edits.positions import Indices, Positions, as_indices, names_in
from interp.errors import InputError, shown
from interp.models.sites import Component, Names, Site, split_names


@dataclass(frozen=True, init=False)
class Edit:
    """A change to some activations, for `measure` or `edited`.

    Args:
        components: One name or a list, such as `"L9H6"`, `"L11N2187"` or `"L8.resid_post"`. Each is changed by itself.
        operation: `Zero()`, `Mean()`, `Resample(batch)`, `Add(vector)`, `Set(vector)`, `Scale(factor)`,
            `Noise(std)`, `Project(basis)`, `Knockout(keys)`, or any function of `[token, feature]`.
        positions: Token indices, where -1 or `"last"` is the prompt's last token, or names such as `"subject:last"`. By
            default every token is edited, the answer's too.
    """

    components: tuple[str, ...]
    operation: Operation
    positions: Indices

    def __init__(
        self, components: Names, operation: Operation | Callable[[Tensor], Tensor], positions: Positions = None
    ) -> None:
        if isinstance(operation, type) and issubclass(operation, Operation):
            raise InputError(f"an edit takes an operation such as {operation.__name__}(...), not its class")
        if not isinstance(operation, Operation):
            if not callable(operation):
                raise InputError(
                    f"an edit takes an operation, such as Zero() or Add(vector), or a function; not {shown(operation)}"
                )
            operation = Function(cast(Callable[[Tensor], Tensor], operation))
        object.__setattr__(self, "components", split_names(components))
        object.__setattr__(self, "operation", operation)
        object.__setattr__(self, "positions", as_indices(positions))


def edit_list(given: object) -> list[Edit]:
    """One edit, or several that are made together."""
    several = given if isinstance(given, Iterable) and not isinstance(given, str | Mapping) else [given]
    edits = []
    for edit in several:
        if not isinstance(edit, Edit):
            raise InputError(f'expected an Edit, such as Edit("L9H6", Zero()), or a list of them; not {shown(edit)}')
        edits.append(edit)
    return edits


@dataclass(frozen=True, eq=False)
class Means:
    """The mean activations that one edit needs."""

    tables: Mapping[Site, Float[Tensor, "slot *feature"]]
    """A row for each of the edit's positions. For an edit of all tokens, a row for each slot of the lineup. A pattern's
    keys are in slots too."""
    lineups: Mapping[bool, Lineup]
    """For the encoder's rows (True) and the decoder's."""
    bos: bool
    """Whether position 0 is a BOS. It is unlike any other token, so it enters no mean and is left as it is."""
    kind: str
    """Which mean it is, in words."""
    examples: int
    """How many examples count in it; of several positions, in the mean with the fewest."""
    positions: Indices
    """Those that they were taken at. The means of all tokens also serve an edit of some."""


@dataclass(frozen=True, eq=False)
class BoundEdit:
    """An edit checked against a model and its examples, with any means measured. A sweep takes only these."""

    components: tuple[Component, ...]
    operation: Operation
    positions: Indices = None
    means: Means | None = None
    warnings: tuple[str, ...] = ()
    spares_bos: bool = False
    """Whether position 0 is a BOS that the operation leaves as it is."""
    source_openings: Mapping[bool, int] | None = None
    """If the source's prompts may have other lengths: on each side, how many tokens are matched from the start."""

    @property
    def names(self) -> list[str]:
        """The named positions that it uses."""
        return names_in(self.positions) + names_in(self.operation.key_positions)

    def only(self, components: Iterable[Component]) -> "BoundEdit":
        """The same edit of some of its components."""
        return replace(self, components=tuple(components))
