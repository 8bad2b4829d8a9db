"""What an edit can do to an activation. Each is written once, and every way of running a model calls `apply`.

To add one, subclass `Operation` here and export it from `interp/__init__.py` and `headwise/__init__.py`.
"""

import math
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from numbers import Real
from typing import Any, ClassVar, Protocol, cast

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from interp.data.batch import Batch
from interp.edits.positions import Indices, Positions, as_indices
from interp.errors import InputError, shown, whole_number
from interp.models.sites import Component

Rows = Float[Tensor, "token feature"]


class Tokens(Protocol):
    """What an operation may ask about the tokens that it is given."""

    @property
    def component(self) -> Component: ...

    @property
    def example(self) -> Int[Tensor, " token"]:
        """The number of each token's example. Only for an operation that is `per_example`."""

    @property
    def position(self) -> Int[Tensor, " token"]: ...

    @property
    def has_sink(self) -> bool:
        """Whether the model's softmax has one more score, which stands for no token."""

    def in_source(self) -> Rows:
        """The same tokens' activations in the run on the operation's `source`."""

    def mean(self) -> Rows:
        """The mean activation that stands for each token. Only for `Mean`."""

    def keys(self) -> Bool[Tensor, "token key"]:
        """In each token's attention pattern, the keys at the operation's `key_positions`."""

    def on_device(self, constant: Tensor) -> Tensor:
        """One of the operation's `constants`, where the activations are."""


class Operation(ABC):
    """A frozen value with one method. Its other members tell the backends what it needs."""

    replaces: ClassVar[bool] = False
    """Whether the result ignores `x`, so that applying it twice is the same as once."""
    elementwise: ClassVar[bool] = False
    """Whether it treats each feature by itself, so that many neurons can be edited in one call."""
    selective: ClassVar[bool] = False
    """Whether it must be given the edited tokens alone. Otherwise it may get others too, which spares a GPU a stop."""
    spares_bos: ClassVar[bool] = False
    """Whether an edit of all tokens leaves out a BOS at the start."""

    @abstractmethod
    def apply(self, x: Rows, tokens: Tokens) -> Tensor:
        """The new activation of one component, for tokens of any examples in any order. It must not change `x`."""

    def __repr__(self) -> str:
        given = [getattr(self, each.name) for each in fields(cast(Any, self)) if each.repr]
        return f"{type(self).__name__}({', '.join(_briefly(value) for value in given if value is not None)})"

    @property
    def per_example(self) -> bool:
        """Whether it treats two examples with the same tokens differently. If so, the engine shares no prefix."""
        return False

    @property
    def source_batch(self) -> Batch | None:
        """The examples of the run that `Tokens.in_source` reads."""
        return None

    @property
    def key_positions(self) -> Indices:
        """The positions that `Tokens.keys` gives."""
        return None

    @property
    def constants(self) -> tuple[Tensor, ...]:
        """Its own tensors. Those of all a sweep's edits go to a GPU together."""
        return ()

    @property
    def shape(self) -> tuple[int | None, int | None]:
        """The number of examples and of features that it was made for; None for any."""
        return None, None

    @property
    def joins_heads(self) -> bool:
        """Whether it takes all a layer's heads at once, as `[token, head, feature]`."""
        return False


@dataclass(frozen=True)
class Zero(Operation):
    """The activation becomes zero."""

    replaces = elementwise = True

    def apply(self, x: Rows, tokens: Tokens) -> Tensor:
        return x.new_zeros(())


@dataclass(frozen=True, repr=False)
class Mean(Operation):
    """The activation becomes its mean.

    At given positions it is the mean at each. Otherwise it is taken by position, with examples of unequal lengths lined
    up at the ends of their prompts.

    Args:
        reference: The examples to average over. By default, the ones being measured.
    """

    reference: Batch | None = None
    replaces = elementwise = True

    def __post_init__(self) -> None:
        if self.reference is not None:
            _require_batch("the reference of Mean", self.reference)

    def apply(self, x: Rows, tokens: Tokens) -> Tensor:
        return tokens.mean()


@dataclass(frozen=True, repr=False)
class Resample(Operation):
    """The activation becomes its value in a run on other prompts.

    A prompt of another length is lined up at its end.

    Args:
        batch: One example for each one edited, such as `data.corrupted()`.
    """

    batch: Batch
    replaces = elementwise = True

    def __post_init__(self) -> None:
        _require_batch("the source of Resample", self.batch)

    @property
    def source_batch(self) -> Batch:
        return self.batch

    def apply(self, x: Rows, tokens: Tokens) -> Tensor:
        return tokens.in_source()


@dataclass(frozen=True, eq=False, repr=False)
class _WithVector(Operation):
    vector: Tensor

    def __post_init__(self) -> None:
        rule = f"{type(self).__name__} takes [feature] or [example, feature]"
        object.__setattr__(self, "vector", _vectors(rule, self.vector))

    @property
    def per_example(self) -> bool:
        return self.vector.ndim == 2

    @property
    def shape(self) -> tuple[int | None, int]:
        examples = len(self.vector) if self.per_example else None
        return examples, self.vector.shape[-1]

    @property
    def constants(self) -> tuple[Tensor, ...]:
        return (self.vector,)

    def _for(self, x: Rows, tokens: Tokens) -> Tensor:
        vector = fitted(tokens.on_device(self.vector).to(x.dtype), x.shape[1])
        return vector[tokens.example] if self.per_example else vector


@dataclass(frozen=True, eq=False, repr=False)
class Add(_WithVector):
    """A vector is added to the activation.

    Args:
        vector: `[feature]`, or `[example, feature]` to give each example its own.
    """

    def apply(self, x: Rows, tokens: Tokens) -> Tensor:
        return x + self._for(x, tokens)


@dataclass(frozen=True, eq=False, repr=False)
class Set(_WithVector):
    """The activation becomes a vector.

    Args:
        vector: `[feature]`, or `[example, feature]` to give each example its own.
    """

    replaces = True

    def apply(self, x: Rows, tokens: Tokens) -> Tensor:
        return self._for(x, tokens).expand_as(x)


@dataclass(frozen=True)
class Scale(Operation):
    """The activation is multiplied by a number.

    Args:
        factor: That number.
    """

    factor: float
    elementwise = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "factor", finite_number("the factor of Scale", self.factor))

    def apply(self, x: Rows, tokens: Tokens) -> Tensor:
        return self.factor * x


@dataclass(frozen=True)
class Noise(Operation):
    """Gaussian noise is added to the activation.

    Args:
        std: Its standard deviation.
        seed: With the component, the example's number and the position, this alone decides a token's noise.
    """

    std: float
    seed: int = 0
    selective = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "std", finite_number("the std of Noise", self.std))
        object.__setattr__(self, "seed", whole_number("the seed of Noise", self.seed, 0))
        if self.std < 0:
            raise InputError(f"the std of Noise cannot be negative, and is {self.std}")

    @property
    def per_example(self) -> bool:
        return True

    def apply(self, x: Rows, tokens: Tokens) -> Tensor:
        component = zlib.crc32(str(replace(tokens.component, embed=False)).encode())
        draws = [
            np.random.default_rng([self.seed, component, example, position]).standard_normal(x.shape[1])
            for example, position in zip(tokens.example.tolist(), tokens.position.tolist(), strict=True)
        ]
        return x + self.std * torch.from_numpy(np.array(draws)).to(x)


@dataclass(frozen=True, eq=False, repr=False)
class Project(Operation):
    """The activation loses its part in a subspace, or takes that part from another run.

    Args:
        basis: `[feature]` or `[rank, feature]`. It need not be orthogonal or normalised.
        source: The examples whose run gives that part, one for each one edited. Without it, the part becomes zero.
    """

    basis: Tensor
    source: Batch | None = None
    _orthonormal: Tensor = field(init=False, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "basis", _vectors("Project takes [feature] or [rank, feature]", self.basis))
        if self.source is not None:
            _require_batch("the source of Project", self.source)
        object.__setattr__(self, "_orthonormal", _orthonormal(self.basis))

    @property
    def source_batch(self) -> Batch | None:
        return self.source

    @property
    def shape(self) -> tuple[None, int]:
        return None, self.basis.shape[-1]

    @property
    def constants(self) -> tuple[Tensor, ...]:
        return (self._orthonormal,)

    def apply(self, x: Rows, tokens: Tokens) -> Tensor:
        basis = fitted(tokens.on_device(self._orthonormal).to(x.dtype), x.shape[1])
        removed = x if self.source is None else x - tokens.in_source()
        return x - removed @ basis.T @ basis


@dataclass(frozen=True)
class Knockout(Operation):
    """An attention pattern loses its attention to some positions, and is renormalised.

    The edit's own positions are the queries. A query that is left with no key attends to nothing.

    Args:
        keys: The positions that may not be attended to.
    """

    keys: Positions

    def __post_init__(self) -> None:
        if self.keys is None:
            raise InputError("Knockout needs the positions of the keys, such as [1, 2]; to cut all, use Zero()")
        object.__setattr__(self, "keys", as_indices(self.keys, "keys"))

    @property
    def key_positions(self) -> Indices:
        return cast(Indices, self.keys)

    def apply(self, x: Rows, tokens: Tokens) -> Tensor:
        return without_keys(x, tokens.keys(), tokens.has_sink)


@dataclass(frozen=True, repr=False)
class Function(Operation):
    """The user's own function of `[token, feature]`. It must treat each token by itself."""

    function: Callable[[Tensor], Tensor]
    selective = True

    def apply(self, x: Rows, tokens: Tokens) -> Tensor:
        result = self.function(x)
        if not isinstance(result, Tensor) or result.shape != x.shape:
            got = f"the shape {list(result.shape)}" if isinstance(result, Tensor) else shown(result)
            raise InputError(
                f"the function that edits {tokens.component} was given [token, feature] as {list(x.shape)}, and must "
                f"return a tensor of that shape, not {got}"
            )
        return result


def without_keys(pattern: Float[Tensor, "token key"], cut: Bool[Tensor, "token key"], has_sink: bool = False) -> Tensor:
    """As if those keys were masked before the softmax. A sink has what a pattern lacks of 1, and gains like any key."""
    rest = pattern.masked_fill(cut, 0)
    total = rest.sum(1, keepdim=True)
    if has_sink:
        total = total + (1 - pattern.sum(1, keepdim=True)).clamp(min=0)
    return rest / total.masked_fill(total == 0, 1)


def fitted(values: Tensor, features: int) -> Tensor:
    """Cut or padded with zeros. Only a pattern needs it: its features are keys, as many as the longest row in hand."""
    missing = features - values.shape[-1]
    return torch.nn.functional.pad(values, (0, missing)) if missing else values


def _orthonormal(basis: Tensor) -> Float[Tensor, "rank feature"]:
    rows = torch.atleast_2d(basis).detach().cpu()
    unit_rows = torch.nn.functional.normalize(rows.double())
    _, sizes, directions = torch.linalg.svd(unit_rows, full_matrices=False)
    if not sizes[0]:
        raise InputError("the basis of Project is zero, so it spans nothing")
    # A row that is a sum of the others, up to its rounding, adds no direction.
    precision = torch.float32 if rows.dtype == torch.float64 else rows.dtype
    rounding = 4 * torch.finfo(precision).eps
    return directions[sizes > rounding * sizes[0]]


def _vectors(rule: str, given: Any) -> Tensor:
    try:
        values = given if isinstance(given, Tensor) else torch.from_numpy(np.array(given, dtype=np.float64))
    except (TypeError, ValueError, RuntimeError):
        raise InputError(f"{rule} as a tensor or an array of numbers, not {shown(given)}") from None
    if values.ndim not in (1, 2) or not values.numel():
        raise InputError(f"{rule}, not the shape {list(values.shape)}")
    if not values.isfinite().all():
        raise InputError(f"{rule} of finite numbers; these hold NaN or infinity")
    return values if values.is_floating_point() else values.float()


def finite_number(what: str, given: Any) -> float:
    value = given
    if isinstance(given, Tensor | np.ndarray) and math.prod(given.shape) == 1:
        value = given.item()
    if not isinstance(value, Real) or not math.isfinite(value):
        raise InputError(f"{what} must be one finite number, not {shown(given)}")
    return float(value)


def _require_batch(what: str, given: object) -> None:
    if not isinstance(given, Batch):
        raise InputError(f"{what} must be a Batch of examples, such as data.corrupted(), not {shown(given)}")


def _briefly(value: object) -> str:
    if isinstance(value, Batch):
        return f"<{value.headline}>"
    if isinstance(value, Tensor):
        return f"<tensor {list(value.shape)}, norm {float(value.norm()):.3g}>"
    return getattr(value, "__name__", None) or repr(value)
