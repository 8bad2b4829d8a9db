"""Whether the engine, attribution or weight analysis may take a model, decided from its config field by field."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from interp.errors import InputError, shown
from interp.models.config import Config
from interp.models.families import Family
from interp.models.fields import KNOWN, LAYER_TYPES, LENS_ARCHITECTURES, OF_FAMILIES, Switch, Use

Fields = Mapping[str, Any]


def field_in_the_way(
    fields: Fields, config: Config, use: Use, switches: Mapping[str, Switch], ignored: Sequence[str] = ()
) -> str | None:
    """What rules out this use, in words. The `ignored` fields do so too."""
    if config.architecture == "masked":
        return "it is a masked language model"
    if use in LENS_ARCHITECTURES.get(fields.get("original_architecture", ""), ()):
        return has_field("original_architecture", fields["original_architecture"])
    for name, value in fields.items():
        if name in switches and use in switches[name].stops and value not in switches[name].plain:
            return has_field(name, value)
    if ignored:
        return has_field(ignored[0], fields[ignored[0]])
    if fields.get("word_embed_proj_dim", config.d_model) != config.d_model:
        return has_field("word_embed_proj_dim", fields["word_embed_proj_dim"])
    if fields.get("final_rms") and str(fields.get("normalization_type")).startswith("LN"):
        return has_field("final_rms", True)
    if odd := set(fields.get("layer_types", ())) - LAYER_TYPES[use]:
        return has_field("layer_types", sorted(odd))
    if unknown := sorted(fields.keys() - KNOWN):
        return f"its config has {', '.join(unknown)}, which Headwise does not know"
    return None


def fields_ignored_by(family: Family | None, fields: Fields) -> list[str]:
    """Windows and caps that are set, though the family is not known to read them."""
    if not fields.get("use_local_attn", True):
        return []
    return [name for name, member in OF_FAMILIES.items() if fields.get(name) and not getattr(family, member, None)]


def require_language_model(kind: str) -> None:
    """By the name of a Hugging Face class. Run as a language model, a classifier would answer another question."""
    if re.search(r"For(\w*Classification|QuestionAnswering\w*|MultipleChoice|NextSentencePrediction)$", kind):
        raise InputError(
            f"this model is a {kind}, and only pretrained models that predict tokens can be analysed; use the "
            "language model that it was trained from"
        )


def has_field(name: str, value: object) -> str:
    return f"its config has {name}={shown(value)}"
