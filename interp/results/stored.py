"""A result as one safetensors file: its arrays as tensors, and all else as JSON in the tensor `json`."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

import numpy as np
import safetensors.numpy
from pydantic import ValidationError
from safetensors import SafetensorError

from interp.errors import InputError
from interp.results.effects import Effects, Term
from interp.results.encoding import Tensors, decode, encode
from interp.results.migrations import from_format_1
from interp.results.schema import FORMAT, EffectsRecord, ResultRecord, TermRecord

_READERS = {1: from_format_1, FORMAT: decode}
"""For each format, what turns its JSON and tensors into the fields of today's `ResultRecord`."""


def to_bytes(record: ResultRecord) -> bytes:
    tensors: Tensors = {}
    text = json.dumps({"format": FORMAT, "result": encode(record, tensors)}, allow_nan=False)
    tensors["json"] = np.frombuffer(text.encode(), np.uint8)
    return safetensors.numpy.save(tensors)


def read(path: Path) -> ResultRecord:
    with naming_damage(path):
        tensors = safetensors.numpy.load(path.read_bytes())
        document = json.loads(tensors["json"].tobytes())
        version = document["format"]
        if type(version) is not int or version < 1:
            raise ValueError(f"its format is {version!r}")
    if version > FORMAT:
        raise InputError(
            f"{path} has format {version}, but this Headwise reads up to format {FORMAT}; upgrade Headwise"
        )
    with naming_damage(path):
        fields = _READERS[version](document["result"], tensors)
        return ResultRecord.model_validate(fields)


@contextmanager
def naming_damage(path: Path) -> Iterator[None]:
    """Turns whatever goes wrong with a file's content into an error that names the file."""
    damaged = f"{path} is damaged, or is no result of Headwise"
    try:
        yield
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, ["result", *first["loc"]]))
        raise InputError(f"{damaged}: {place[:100]}: {first['msg'][:100]}") from error
    except KeyError as error:
        raise InputError(f"{damaged}: it lacks {str(error)[:100]}") from error
    except (SafetensorError, IndexError, TypeError, ValueError, AttributeError, RecursionError) as error:
        raise InputError(f"{damaged}: {str(error)[:100]}") from error


def effects_to_record(effects: Effects) -> EffectsRecord:
    statistic: Literal["mean", "proportion", "paired_proportion"] = "mean"
    if effects.of_accuracy:
        statistic = "paired_proportion"
    elif effects.of_share:
        statistic = "proportion"
    return EffectsRecord(
        rows=effects.rows,
        examples=effects.examples,
        example_ids=effects.numbers,
        terms=[TermRecord(values=term.values, gaps=term.gaps, jump=term.jump) for term in effects.terms],
        baseline=effects.baseline,
        statistic=statistic,
        rows_considered=effects.chosen_from,
    )


def effects_from_record(record: EffectsRecord) -> Effects:
    return Effects(
        rows=record.rows,
        terms=[Term(term.values, term.gaps, term.jump) for term in record.terms],
        described=record.examples,
        numbers=record.example_ids,
        baseline=record.baseline,
        of_accuracy=record.statistic == "paired_proportion",
        of_share=record.statistic == "proportion",
        chosen_from=record.rows_considered,
    )
