"""How our torch hooks are told from the user's."""

from collections.abc import Callable
from typing import Any


class OurHook:
    """A torch hook that `edited` has put on the user's model. It acts on no copy."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function

    def __call__(self, *arguments: Any) -> Any:
        return self.function(*arguments)

    def __deepcopy__(self, memo: dict[int, Any]) -> "OurHook":
        """Nothing would ever remove it from a copy that the user makes, so there it does nothing."""
        return OurHook(_nothing)


def _nothing(*_: Any) -> None:
    return None
