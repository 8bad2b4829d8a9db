"""Metrics of what a model writes, as the user states them."""

import inspect
import math
import re
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np
from torch import Tensor

from interp.data.roles import OTHER_ANSWERS
from interp.data.spacing import joins_a_word
from interp.errors import InputError, require_choice, shown, whole_number
from interp.measure.sampling import Sampling

MAX_TOKENS = 32
"""How many tokens a pretrained model writes, unless the user says."""
_INSIDE_A_NUMBER = re.compile(r"(?<=\d)[.,]\d|(?<=\d[.,])\d")
Row = Mapping[str, Any]


def contains_answer(text: str, row: Row) -> bool:
    """As whole words or a whole number, in any letter case and spacing: 7 is in neither 17 nor 7.5."""
    answers = [row["answer"], *(row.get(OTHER_ANSWERS) or ())]
    return any(_contains(text, answer) for answer in answers)


def _contains(text: str, given: object) -> bool:
    text, answer = (" ".join(str(words).casefold().split()) for words in (text, given))
    if not answer:
        raise InputError(f"the answer {shown(given)} is blank, so contains_answer cannot look for it")

    def is_boundary(place: int) -> bool:
        return not joins_a_word(text, place) and not _INSIDE_A_NUMBER.match(text, place)

    starts = (match.start() for match in re.finditer(f"(?={re.escape(answer)})", text))
    return any(is_boundary(start) and is_boundary(start + len(answer)) for start in starts)


OF_TEXTS = {"contains_answer": contains_answer}


@dataclass(frozen=True)
class Generated:
    """A metric of the text that the model writes, for `measure`, `ablate` and `knockout`.

    Args:
        function: Gives a number, True or False for `(text, row)`, where `row` is a dict of the example's columns, or
            for the text alone. It is called once for each different text of an example. `"contains_answer"` is built
            in.
        max_tokens: The most tokens to write. A text ends sooner at one of the model's end tokens.
        temperature: Above 0, texts are sampled, with the same random numbers under every edit.
        name: What reports call it. By default, the function's name.
    """

    function: Callable[..., object] | str
    max_tokens: int = MAX_TOKENS
    _: KW_ONLY
    temperature: float = 0.0
    name: str = ""

    def __post_init__(self) -> None:
        if isinstance(self.function, str):
            require_choice("metric of texts", self.function, OF_TEXTS)
        elif not callable(self.function):
            raise InputError(f"Generated takes a function of (text, row), not {shown(self.function)}")
        object.__setattr__(self, "max_tokens", whole_number("max_tokens", self.max_tokens, 1))
        Sampling(self.temperature)
        if not self.name:
            own = getattr(self._function, "__name__", "")
            object.__setattr__(self, "name", own if own.isidentifier() else "text_score")
        if not _accepts(self._function, 1) and not _accepts(self._function, 2):
            raise InputError(f"the function of {self.name} must take (text, row), or the text alone")

    def __repr__(self) -> str:
        return f"Generated({self.name}, max_tokens={self.max_tokens}, temperature={self.temperature})"

    @property
    def needs_answers(self) -> bool:
        return isinstance(self.function, str)

    def value(self, text: str, row: Row) -> float:
        result = self._function(text, dict(row)) if self._takes_row else self._function(text)
        if isinstance(result, Tensor | np.ndarray | np.generic) and math.prod(result.shape) == 1:
            result = result.item()
        if not isinstance(result, Real) or not math.isfinite(result):
            raise InputError(
                f"{self.name} must return True, False or a finite number, but for {shown(text[:60])} it returned "
                f"{shown(result)}"
            )
        return float(result)

    @property
    def _function(self) -> Callable[..., object]:
        return OF_TEXTS[self.function] if isinstance(self.function, str) else self.function

    @cached_property
    def _takes_row(self) -> bool:
        """A second parameter with a default is some setting of the function's, unless it is called `row`."""
        if not _accepts(self._function, 1):
            return True
        return _accepts(self._function, 2) and list(inspect.signature(self._function).parameters)[1:2] == ["row"]


def _accepts(function: Callable[..., object], arguments: int) -> bool:
    try:
        inspect.signature(function).bind(*range(arguments))
    except TypeError:
        return False
    except ValueError:  # it is built in, and does not say what it takes
        return arguments == 1
    return True
