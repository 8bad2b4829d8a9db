"""What was done to activations before an SAE saw them in training, folded into its weights as sae-lens folds it."""

import json
import math
from dataclasses import dataclass
from pathlib import Path

from interp.edits.sae.stored import Weights
from interp.errors import InputError, shown
from interp.models.downloads import first_line
from interp.textfiles import read_text

SCALER = "activation_scaler.json"
WHITENING = "activation_whitening.safetensors"


@dataclass(frozen=True)
class Scaler:
    factor: float = 1.0
    has_whitening: bool | None = False
    """None if the file does not say."""


def read_scaler(path: Path) -> Scaler:
    text = read_text(path)
    try:
        fields = json.loads(text)
        factor = fields["scaling_factor"]
    except (ValueError, TypeError, KeyError) as error:
        raise InputError(f'{path} should hold JSON such as {{"scaling_factor": 0.5}}: {first_line(error)}') from error
    if factor is None:
        factor = 1.0
    if type(factor) not in (int, float) or not 0 < factor < math.inf:
        raise InputError(f"{path} has the scaling_factor {shown(factor)}, which is no positive number")
    return Scaler(factor, fields.get("has_whitening"))


def scaled(weights: Weights, factor: float) -> Weights:
    """For an SAE that was trained on `x * factor`."""
    if factor == 1:
        return weights
    folded = {key: weights[key] / factor for key in ("W_dec", "b_dec")}
    return weights | folded | {"W_enc": weights["W_enc"] * factor}


def with_unit_decoder(weights: Weights) -> Weights:
    """For an SAE whose activations are multiplied by their decoder vectors' norms."""
    norms = weights["W_dec"].norm(dim=1)
    folded = {key: weights[key] * norms for key in ("W_enc", "b_enc")}
    return weights | folded | {"W_dec": weights["W_dec"] / norms.clamp(min=1e-30)[:, None]}


def whitened(weights: Weights, whitening: Weights, subtracts_b_dec: bool) -> Weights:
    """For an SAE that was trained on `(x - mean) @ matrix`."""
    mean = whitening["mean"].double()
    inverse = whitening["inverse_matrix"].double()
    encoder = whitening["matrix"].double() @ weights["W_enc"].double()
    folded = {
        "W_enc": encoder,
        "b_enc": weights["b_enc"] if subtracts_b_dec else weights["b_enc"] - mean @ encoder,
        "W_dec": weights["W_dec"].double() @ inverse,
        "b_dec": weights["b_dec"].double() @ inverse + mean,
    }
    return weights | {key: tensor.float() for key, tensor in folded.items()}
