"""The logit lens of one prompt, as a figure and in words. Both take the table that `prompt_lens` gives."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from interp.report import figures
from interp.report.views import CellTexts, HeatMap
from interp.report.words import number, quoted, visible

_CAPTION = (
    "The stream after each layer, put through the final norm and unembedded. A cell has the top token there and, "
    "under it, the answer's rank. It is shaded by the answer's probability."
)


def lens_map(lens: pd.DataFrame, tokens: Sequence[str], title: str = "Logit lens") -> HeatMap:
    """Depths by positions. `tokens` are the labels of all the positions that the model read."""
    names = list(lens.component.unique())
    positions = list(lens.position.unique())

    def cells(values: object) -> list[list[str]]:
        return np.array(values, dtype=object).reshape(len(names), len(positions)).tolist()

    answer = np.exp(lens.answer_logprob.to_numpy())
    top = [visible(token) for token in lens.token]
    described = [
        f"top token {token} ({number(probability, 3)}); the answer has rank {rank:,} ({number(own, 3)})"
        for token, probability, rank, own in zip(top, lens.probability, lens.answer_rank, answer, strict=True)
    ]
    texts = CellTexts(cells(top), cells([f"#{rank:,}" for rank in lens.answer_rank]), cells(described))
    shaded = figures.heatmap(
        title,
        answer.reshape(len(names), len(positions)),
        x=[f"{position} {visible(tokens[position])}" for position in positions],
        y=[name.removesuffix(".resid_post") for name in names],
        x_title="position and token read",
        y_title="layer",
        value_title="the answer's probability",
        limit=1.0,
        signed=False,
        caption=_CAPTION,
    )
    return replace(shaded, texts=texts)


def depth_sentence(lens: pd.DataFrame, position: int, answer: str) -> str:
    """Where in depth the answer becomes the top token at one position, or how near it comes."""
    rows = lens[lens.position == position]
    return ranks_sentence(list(rows.component), rows.answer_rank, answer, f" at position {position}")


def ranks_sentence(depths: Sequence[str], answer_ranks: ArrayLike, answer: str, where: str = "") -> str:
    """The same, from the answer's rank at each depth."""
    ranks = np.asarray(answer_ranks)
    places = [depth_in_words(name) for name in depths]
    opening = f"In the logit lens{where}, {quoted(answer)}"
    on_top = np.flatnonzero(ranks == 1)
    if not len(on_top):
        best = len(ranks) - 1 - int(ranks[::-1].argmin())
        if best == len(ranks) - 1:
            return f"{opening} is never the top token; it comes nearest at the output, with rank {ranks[best]:,}."
        return (
            f"{opening} is never the top token; it comes nearest {places[best]}, with rank {ranks[best]:,}, and ends "
            f"with rank {ranks[-1]:,}."
        )
    if ranks[-1] > 1:
        return f"{opening} is last the top token {places[on_top[-1]]}, and ends with rank {ranks[-1]:,}."
    if len(on_top) == len(ranks):
        return f"{opening} is the top token at every depth, from the embeddings on."
    settled = int(np.flatnonzero(ranks > 1)[-1]) + 1
    if settled == len(ranks) - 1:
        sentence = f"{opening} becomes the top token {places[settled]}, the last"
    else:
        sentence = f"{opening} becomes the top token {places[settled]}, and stays so"
    sentence += f"; one layer earlier its rank is {ranks[settled - 1]:,}."
    return sentence + (f" It is also on top {places[on_top[0]]}." if on_top[0] < settled else "")


def depth_in_words(component: str) -> str:
    """`after layer 9`, for `L9.resid_post`."""
    if component.endswith("embed"):
        return "at the embeddings"
    return f"after layer {component.removesuffix('.resid_post').rpartition('L')[2]}"
