"""What causal tracing needs of its examples: positions that line them up, a size of noise, and an answer to lose."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import pandas as pd
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from analyses.common.evaluator import Evaluator
from interp.data.batch import Batch
from interp.edits.positions import as_indices, names_in, prompt_ends, slots
from interp.errors import InputError, option, shown
from interp.measure.metrics import ACCURACY
from interp.measure.recording import outcomes
from interp.measure.sweep import sweep
from interp.models.config import Config
from interp.models.sites import Site
from interp.models.state import read_state
from interp.report.words import number
from interp.results import intervals


@dataclass(frozen=True, eq=False)
class Places:
    """The tokens of each input that each named position stands for."""

    subject: str
    tokens: Mapping[str, Bool[Tensor, "back example"]]
    """Counted back from the input's end: the last token comes first."""
    warnings: list[str]

    @classmethod
    def of(cls, data: Batch, config: Config, subject: str) -> "Places":
        if not isinstance(subject, str) or names_in(as_indices(subject, "subject")) != [subject]:
            raise InputError(f"subject is the name of one column, of text or token indices, not {shown(subject)}")
        feed = data.feed(config)
        start, stop = feed.span(subject).T
        ends = prompt_ends(feed, config.has_encoder)
        outside = (start < 0) | (stop > ends) | (start >= stop)
        if outside.any():
            raise InputError(
                f"in {data.described.named(outside)}, {subject} is no token of the prompt; remove such rows"
            )
        at = ends - 1 - torch.arange(int(ends.max()))[:, None]
        mask = torch.zeros_like(at, dtype=torch.bool)
        if config.architecture == "masked":
            mask = at == feed.scored[:, 0]
        sees_ahead = config.has_encoder or not config.causal  # otherwise noise cannot reach an earlier token
        tokens = {
            "before": (at >= 0) & (at < start) & ~mask & sees_ahead,
            f"{subject}:first": at == start,
            f"{subject}:middle": (start < at) & (at < stop - 1),
            f"{subject}:last": at == stop - 1,
            f"{subject}+1": at == stop,
            "further": (stop < at) & (at < ends - 1) & ~mask,
            "mask": mask,
            "last": at == ends - 1,
        }
        warnings = []
        ending = stop == ends
        if ending.any():
            warnings.append(
                f"In {data.described.named(ending)} the prompt ends with the {subject}, so {subject}:last and last "
                "are one token. To tell them apart, leave those out."
            )
        return cls(subject, {name: named for name, named in tokens.items() if named.any()}, warnings)

    def indices(self, site: Site) -> range:
        """The positions to restore, each in all the examples at once."""
        if _in_decoder(site):
            return range(-1, -2, -1)
        is_named = torch.stack(list(self.tokens.values())).any(2).any(0)
        farthest = int(is_named.nonzero().max())
        return range(-1, -2 - farthest, -1)

    def means(self, site: Site, values: Float[Tensor, "index example"]) -> dict[str, Float[Tensor, " example"]]:
        """From a value for each of `indices`, one for each named position. NaN where an example has no such token."""
        if _in_decoder(site):
            return {"last": values[0]}
        return {name: (values * named[: len(values)]).sum(0) / named.sum(0) for name, named in self.tokens.items()}

    def example(self, data: Batch) -> pd.DataFrame:
        """The tokens at each position, in the first example that has the most positions."""
        has_position = torch.stack([named.any(0) for named in self.tokens.values()])
        row = int(has_position.sum(0).argmax())
        from_end = data.labels(data.inputs[row])[::-1]
        own = {}
        for name, named in self.tokens.items():
            labels = [label for back, label in enumerate(from_end) if named[back, row]]
            own[name] = labels[::-1]
        counts = has_position.sum(1).tolist()
        heading = f"tokens in row {int(data.described.row_numbers[row])}"
        return pd.DataFrame({"position": list(own), heading: list(own.values()), "examples": counts})


def _in_decoder(site: Site) -> bool:
    """An encoder-decoder's output has no subject. It is restored at the token that the answer is read from."""
    return site.stack in ("dec", "cross")


def embedding_std(evaluator: Evaluator, places: Places) -> float:
    """Over all the features of all the subjects' tokens, without any embedding of their positions."""
    count = 0
    total = 0.0
    squares = 0.0
    for embeddings in _subject_embeddings(evaluator, places.subject):
        values = embeddings.cpu().double()
        count += values.numel()
        total += float(values.sum())
        squares += float(values.square().sum())
    variance = squares / count - (total / count) ** 2
    return max(variance, 0) ** 0.5


def _subject_embeddings(evaluator: Evaluator, subject: str) -> Iterator[Float[Tensor, "token feature"]]:
    """Some tokens at a time."""
    config = evaluator.config
    adds_positions = config.positional_embedding_type in ("standard", "sinusoidal") and config.architecture != "masked"
    table = read_state(evaluator.backend.model).get("embed.W_E") if adds_positions else None
    if table is not None:
        feed = evaluator.batch.feed(config)
        ids = feed.side(True)[slots(feed, True, (subject,)) >= 0].to(table.device)
        for part in ids.split(1024):
            yield table[part]
        return
    # Some models scale or normalise their table's rows, so take what the first layer is given.
    site = Site("resid_pre", 0, "enc" if config.has_encoder else "")
    for _, feed, outcome in outcomes(evaluator.backend, evaluator.batch, [site]):
        yield outcome.activations[site][slots(feed, site.on_source, (subject,)) >= 0]


def unknown_facts(evaluator: Evaluator) -> list[str]:
    """A fact that the model does not know has no place where it is recalled."""
    data = evaluator.batch
    if data.wrong is not None or data.scale or not data.answered:  # the answer need not be the likeliest of all
        return []
    right = int(sweep(evaluator.backend, data, [], [ACCURACY]).clean.sum())
    warning = (
        f"The model gives the answer in only {right:,} of the {len(data):,} examples, and the others dilute the "
        f"trace. Keep those that it gets right, with {option('only_correct')}."
    )
    return [warning] if right < 0.9 * len(data) else []


def check_noise(evaluator: Evaluator, clean: Tensor, noised: Tensor) -> list[str]:
    harm = (evaluator.metric.sign * (clean - noised)).numpy()
    (least,), _ = intervals.Means.of(harm[None], evaluator.numbers).bounds()
    warning = (
        f"Noise does no clear harm: {evaluator.metric.name} is {number(float(clean.mean()))} without it and "
        f"{number(float(noised.mean()))} with it. Check that the answer depends on the subject, add examples, or "
        f"raise {option('noise', 'X')}."
    )
    return [warning] if harm.mean() <= 1e-4 or least <= 0 else []
