"""An explanation in words. With one example nothing is sampled, so each sentence quotes measurements, and no test."""

import math

import pandas as pd

from interp.report.words import listed, number, visible
from interp.results.result import Result
from interp.results.rows import measured_rows

NEGLIGIBLE = 0.01
"""In nats. A smaller effect is named in no sentence."""
_LONGEST_QUOTE = 160
_ALSO_NAMED = 0.1
"""Beside the largest effect, another is named if it is at least this share of it."""


def quoted(text: str) -> str:
    words = " ".join(map(visible, text.split(" "))).strip() or visible(text)
    if len(words) > _LONGEST_QUOTE:
        words = f"{words[: _LONGEST_QUOTE - 40]} \u2026 {words[-35:]}"
    return f"\u201c{words}\u201d"


def prediction(result: Result, answer: str, wrong: str | None) -> str:
    """It opens by saying so if the answer is not what the model would give."""
    tokens = result.tables["answer"]
    probability = number(math.exp(tokens.logprob.sum()), 3)
    departures = tokens[tokens["rank"] > 1]
    if departures.empty:
        opening = "The model's first choice is" if len(tokens) == 1 else "The model writes"
        sentence = f"{opening} {quoted(answer)}, with probability {probability}."
    else:
        first = departures.iloc[0]
        preferred = quoted(first.first_choice)
        if preferred == quoted(first.token):  # they differ in a space
            preferred = quoted(visible(first.first_choice))
        preferred += f" ({number(first.first_probability, 3)})"
        sentence = f"The answer {quoted(answer)} is not the model's first choice. "
        if len(tokens) == 1:
            sentence += f"It has rank {first['rank']:,} and probability {probability}; the model prefers {preferred}."
        else:
            sentence += (
                f"Its probability is {probability}; its token {quoted(first.token)} has rank {first['rank']:,}, and "
                f"the model prefers {preferred} there."
            )
    if wrong is None:
        return sentence
    lead = result.summary["baseline"]
    measure = "logit" if len(tokens) == 1 else "log-probability"
    side = "above" if lead >= 0 else "below"
    return f"{sentence} The answer's {measure} is {number(abs(lead), 3)} {side} that of {quoted(wrong)}."


def overview(result: Result) -> str:
    """The piece of the prompt, the head and the neuron that the answer needs most."""
    needed = []
    for name, noun in (("tokens", f"the {result.summary['by']}"), ("heads", "the head"), ("neurons", "the neuron")):
        top = _helping(result.tables[name]).head(1) if name in result.tables else pd.DataFrame()
        needed += [f"{noun} {_with_effect(row)}" for _, row in top.iterrows()]
    if not needed:
        return f"Nothing that was measured costs the answer more than {NEGLIGIBLE} by itself."
    measure = "log-probability" if result.summary["metric"] == "logprob" else "logit difference"
    return f"Of what was measured, its {measure} falls most without {listed(needed)}."


def part(result: Result, name: str, verb: str, every: str) -> str:
    """As in "Hiding X takes ...". `every` says what was measured, as in "Of the 14 tokens"."""
    table = measured_rows(result.tables[name])
    helping = _helping(table)
    if helping.empty:
        found = [f"{every}, none costs the answer more than {NEGLIGIBLE} by itself."]
    else:
        top = helping.iloc[0]
        found = [f"{every}, {_named(top)} costs the answer most: {verb} {_change(result, top.effect)}."]
        if isinstance(top.get("looks_at"), str):
            found.append(f"There it gives {number(top.attention, 2)} of its attention to {quoted(top.looks_at)}.")
        others = helping[1:3][lambda rows: rows.effect >= _ALSO_NAMED * top.effect]
        if len(others):
            verb = "is" if len(others) == 1 else "are"
            found.append(f"Next {verb} {listed(_with_effect(row) for _, row in others.iterrows())}.")
    against = table.loc[table.effect.idxmin()]
    if -against.effect > max(NEGLIGIBLE, _ALSO_NAMED * table.effect.max()):
        found.append(f"Without {_named(against)}, the answer gains {number(-against.effect, 3)}.")
    return " ".join(found)


def writer(table: pd.DataFrame, first_token: str) -> str:
    """The head that adds most to the answer's logit by the direct path."""
    if "direct" not in table or not table.direct.max() > NEGLIGIBLE:
        return ""
    top = table.loc[table.direct.idxmax()]
    logits = number(top.direct, 3)
    sentence = f"By the direct path, {top.component} writes most for {quoted(first_token)} ({logits} in logits)"
    if isinstance(top.looks_at, str):
        sentence += f", and gives {number(top.attention, 2)} of its attention to {quoted(top.looks_at)}"
    return f"{sentence}."


def _helping(table: pd.DataFrame) -> pd.DataFrame:
    table = measured_rows(table)
    return table[table.effect > NEGLIGIBLE].sort_values("effect", ascending=False, kind="stable")


def _named(row: pd.Series) -> str:
    if "text" not in row:
        return f"{row.component} at position {row.position} ({quoted(row.token)})"
    return quoted(row.text) + (f" at position {row.position}" if row.component.startswith("token") else "")


def _with_effect(row: pd.Series) -> str:
    name = _named(row) if "text" in row else f"{row.component} at position {row.position}"
    return f"{name} ({number(row.effect, 3)})"


def _change(result: Result, effect: float) -> str:
    before = result.summary["baseline"]
    after = before - effect
    if result.summary["metric"] != "logprob":
        return f"takes the logit difference from {number(before, 3)} to {number(after, 3)}"
    fall = f"a fall of {number(effect, 3)} in log-probability"
    return f"takes the answer's probability from {number(math.exp(before), 3)} to {number(math.exp(after), 3)}, {fall}"
