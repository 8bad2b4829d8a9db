"""An answer that is a list: of one text, or of several that are all right."""

import ast
import json
import re

_QUOTED = r"""'(?:\\.|[^'\\])*+'|"(?:\\.|[^"\\])*+\""""
_LIST = re.compile(rf"\s*\[(?:\s*(?:{_QUOTED})\s*,?)++\s*\]\s*")


def listed_in(text: str) -> list[str] | None:
    """The texts of a list that a CSV file holds as JSON, or as pandas writes a list or an array."""
    if not _LIST.fullmatch(text):
        return None
    try:
        return list(json.loads(text))
    except ValueError:
        pass
    try:
        return [ast.literal_eval(item) for item in re.findall(_QUOTED, text)]
    except (ValueError, SyntaxError):
        return None
