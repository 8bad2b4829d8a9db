"""Names for the tokens of a model that has no tokenizer, from `model.token_names = [...]`."""

from collections import Counter
from collections.abc import Iterable, Mapping
from numbers import Integral
from typing import Any

from interp.errors import InputError, shown
from interp.models.config import Config
from interp.models.text import Codec, IdCodec


def named_codec(given: Any, codec: Codec, config: Config) -> IdCodec:
    """From a name for each id in order, or a dict either way round. A token with no name keeps its id as one."""
    if not isinstance(codec, IdCodec):
        raise InputError("token_names is for a model with no tokenizer, and this one names its tokens itself")
    by_id = _by_id(given)
    if outside := [token for token in by_id if not 0 <= token < config.d_vocab]:
        raise InputError(f"token_names has a token {outside[0]}, but this model's ids end at {config.d_vocab - 1}")
    names = tuple(str(by_id.get(token, token)) for token in range(config.d_vocab))
    name, count = Counter(names).most_common(1)[0]
    if count > 1 or "" in names:
        raise InputError(f"each token needs a name of its own, and token_names has {shown(name if count > 1 else '')}")
    writes_tokens = config.architecture != "classifier" and config.outputs <= config.d_vocab
    return IdCodec(names, writes_tokens)


def _by_id(given: Any) -> dict[int, object]:
    if not isinstance(given, Iterable) or isinstance(given, set):
        raise InputError(f"token_names must list a name for each token id in order, not {shown(given)}")
    if not isinstance(given, Mapping):
        return dict(enumerate(given))
    if all(isinstance(key, Integral) for key in given):
        return {int(token): name for token, name in given.items()}
    if all(isinstance(value, Integral) for value in given.values()):
        return {int(token): name for name, token in given.items()}
    raise InputError("token_names as a dict must map ids to names, or names to ids")
