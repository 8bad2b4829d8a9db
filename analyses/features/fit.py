"""Whether a sparse autoencoder fits the model and the examples at hand."""

from dataclasses import dataclass, replace

import torch
from jaxtyping import Int
from torch import Tensor

from analyses.common.classes import CRITICAL, damage
from analyses.common.evaluator import Evaluator
from interp.edits.edit import BoundEdit, Edit
from interp.edits.edited_pass import Pass
from interp.edits.sae import SAE, Splice, can_centre, tokens_at_once
from interp.errors import UNDER_COMMAND, InputError, option
from interp.measure.bind import bind
from interp.measure.metrics import KL, Metric
from interp.measure.recording import finite_activations, outcomes
from interp.measure.sweep import sweep
from interp.report.words import number, percent

EXPLAINED = 0.6
"""An SAE that explains less of the variance gets a warning."""


@dataclass(frozen=True, eq=False)
class Fit:
    l0: float
    variance_explained: float | None
    """None if the activations do not vary."""
    spliced: float
    spliced_kl: float
    fired: Int[Tensor, " feature"]
    """On how many of the edited tokens each feature is active."""
    warnings: list[str]

    @classmethod
    def of(cls, evaluator: Evaluator, sae: SAE, edit: BoundEdit) -> "Fit":
        """Over every token but a BOS, whichever of them `edit` reaches."""
        (splice,) = bind(evaluator.backend, evaluator.batch, [Edit(sae.component, Splice(sae))])
        sums = [_Sums(sae)]
        if can_centre(sae.site, evaluator.config):  # to see whether the other choice fits better
            sums.append(_Sums(replace(sae, centre=not sae.centre)))
        fired = _read_tokens(evaluator, sae, splice, edit, sums)
        own = sums[0]
        if not own.tokens:
            raise InputError("these prompts hold only a BOS, which the SAE is not applied to")

        measured = sweep(evaluator.backend, evaluator.batch, [[splice]], [evaluator.metric, KL])
        baseline, _ = measured.clean.mean(1).tolist()
        spliced, kl = measured.edited[:, 0].mean(1).tolist()
        signs = _signs_of_misfit(own, evaluator.metric, baseline, spliced)
        return cls(own.l0, own.explained, spliced, kl, fired, _warnings(evaluator, sae, signs, sums))

    @property
    def summary(self) -> dict[str, float | None]:
        return {name: getattr(self, name) for name in ("l0", "variance_explained", "spliced", "spliced_kl")}


class _Sums:
    """Running totals over the tokens that one SAE is given."""

    def __init__(self, sae: SAE) -> None:
        self.sae = sae
        self.tokens = 0
        self.active = 0
        self.error = 0.0
        self.squares = 0.0
        self.total = torch.zeros(len(sae.W_enc), dtype=torch.float64)

    def add(self, x: Tensor) -> None:
        """The variance is that of what the SAE is given, so a mean that centring takes away is no part of it."""
        active, scale, shift = self.sae.parts(x)
        self.tokens += len(x)
        self.active += int((active != 0).sum())
        self.error += float((self.sae.decoded(active, scale, shift) - x).double().square().sum())
        if self.sae.centre:
            x = x - x.mean(1, keepdim=True)
        given = x.double()
        self.squares += float(given.square().sum())
        self.total += given.sum(0).cpu()

    @property
    def l0(self) -> float:
        return self.active / self.tokens

    @property
    def explained(self) -> float | None:
        variance = self.squares - float(self.total.square().sum()) / self.tokens
        return 1 - self.error / variance if variance > 1e-9 * self.squares else None


def _read_tokens(
    evaluator: Evaluator, sae: SAE, splice: BoundEdit, edit: BoundEdit, sums: list[_Sums]
) -> Int[Tensor, " feature"]:
    """Adds the tokens of `splice` to the sums, and counts on how many tokens of `edit` each feature is active."""
    fired = torch.zeros(len(sae), dtype=torch.long)
    for _, feed, outcome in outcomes(evaluator.backend, evaluator.batch, [sae.site]):
        every, edited = Pass(evaluator.config, feed).writes([splice, edit])
        x = finite_activations(outcome.activations[sae.site][:, :, every.indices[0]].flatten(2))
        for part in x[edited.where].split(tokens_at_once(sae)):
            fired += (sae.encode(part) != 0).sum(0).cpu()
        for part in x[every.where].split(tokens_at_once(sae)):
            for each in sums:
                each.add(part)
    return fired


def _signs_of_misfit(sums: _Sums, metric: Metric, baseline: float, spliced: float) -> list[str]:
    signs = []
    if sums.explained is not None and sums.explained < EXPLAINED:
        signs.append(f"it explains {percent(sums.explained)} of the variance")
    if not 1 <= sums.l0 <= len(sums.sae.W_enc):
        signs.append(f"on average {number(sums.l0, 3)} features are active at a token")
    if damage(metric, baseline, baseline - spliced) > CRITICAL:
        signs.append(f"its reconstruction takes {metric.name} from {number(baseline, 3)} to {number(spliced, 3)}")
    return signs


def _warnings(evaluator: Evaluator, sae: SAE, signs: list[str], sums: list[_Sums]) -> list[str]:
    found = []
    if signs:
        trained = f" It was trained on {sae.model_name}." if sae.model_name else ""
        found.append(
            f"The SAE does not fit this model on these examples: {'; '.join(signs)}. Its features may leave out what "
            f"matters.{trained} Check that the model is that one, and that the prompts are like its training text."
        )
    if len(sums) > 1 and sums[1].error < 0.8 * sums[0].error:
        stream = "not centred" if sae.centre else "centred"
        to_function = "" if UNDER_COMMAND.get() else " to load_sae"
        found.append(
            f"The SAE's squared error is {percent(1 - sums[1].error / sums[0].error)} smaller on a stream that is "
            f"{stream}, so it was probably trained on one. If so, pass {option('centre', not sae.centre)}{to_function}."
        )
    if sae.prepend_bos and evaluator.batch.codec.special("bos") is not None and not evaluator.batch.begins_with_bos:
        found.append("The SAE was trained on text that begins with a BOS, but some of these prompts have none.")
    return found
