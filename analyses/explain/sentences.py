"""An explanation in words. With one example nothing is sampled, so each sentence quotes measurements, and no test."""

import math

import pandas as pd

from analyses.explain.question import Question
from interp.models.tokens import unpadded
from interp.report.words import listed, number, percent, quoted, visible
from interp.results.result import Result
from interp.results.rows import measured_rows

NEGLIGIBLE = 0.01
"""In nats. A smaller effect is named in no sentence."""
_ALSO_NAMED = 0.1
"""Beside the largest effect, another is named if it is at least this share of it."""


def prediction(result: Result, answer: str) -> str:
    """It opens by saying so if the answer is not what the model would give."""
    tokens = result.tables["answer"]
    probability = number(math.exp(tokens.logprob.sum()), 3)
    departures = tokens[tokens["rank"] > 1]
    if departures.empty:
        opening = "The model's first choice is" if len(tokens) == 1 else "The model writes"
        return f"{opening} {quoted(answer)}, with probability {probability}."
    first = departures.iloc[0]
    preferred = quoted(first.first_choice)
    token = quoted(first.token)
    if preferred == token:  # they differ in a space
        preferred = quoted(visible(first.first_choice))
        token = quoted(visible(first.token))
    preferred += f" ({number(first.first_probability, 3)})"
    if len(tokens) == 1:
        standing = f"It has rank {first['rank']:,} and probability {probability}; the model prefers {preferred}."
        return f"The answer {token} is not the model's first choice. {standing}"
    return (
        f"The answer {quoted(answer)} is not the model's first choice. Its probability is {probability}; its token "
        f"{token} has rank {first['rank']:,}, and the model prefers {preferred} there."
    )


def comparison(result: Result, question: Question) -> str:
    """With the wrong answer, if there is one. Only two single tokens differ by their logits."""
    batch = question.batch
    if batch.wrong is None:
        return ""
    wrong = unpadded(batch.wrong[0])
    lead = result.summary["baseline"]
    side = "above" if lead >= 0 else "below"
    gap = f"{number(abs(lead), 3)} {side} that of {quoted(batch.codec.decode(wrong))}"
    if len(wrong) == len(question.answer_labels) == 1:
        return f"The answer's logit is {gap}."
    return f"The answer's log-probability is {gap}, and that gap serves as the logit difference."


def untested(question: Question) -> str:
    """With no BOS or chat template before it, the user's own first token is the one that is never edited."""
    if not question.first_position or question.batch.begins_with_bos or question.is_chat:
        return ""
    return (
        f"Nothing was tested at the first token, {quoted(question.inputs[0])}, since attention rests there when a "
        "prompt has no BOS. To test it, put another token before it."
    )


def own_positions(question: Question) -> str:
    """Where a decoder reads its answer so far."""
    if question.batch.source is not None or len(question.fed) == len(question.inputs):
        return ""
    return f"From position {len(question.inputs)} on, the model reads the answer's own tokens."


def overview(result: Result) -> str:
    """The piece of the prompt, the head and the neuron that the answer needs most, and any larger effect against it."""
    nouns = {"tokens": f"the {result.summary['by']}", "heads": "the head", "neurons": "the neuron"}
    parts = {noun: measured_rows(result.tables[name]) for name, noun in nouns.items() if name in result.tables}
    if not parts:
        return ""
    most = {noun: table.loc[table.effect.idxmax()] for noun, table in parts.items()}
    needed = [f"{noun} {_with_effect(row)}" for noun, row in most.items() if row.effect > NEGLIGIBLE]
    if needed:
        sentence = f"Of what was measured, {_measure(result)} falls most without {listed(needed)}."
    else:
        sentence = f"No one edit that was measured lowers {_measure(result)} by more than {NEGLIGIBLE}."
    noun = min(parts, key=lambda noun: parts[noun].effect.min())
    against = parts[noun].loc[parts[noun].effect.idxmin()]
    if -against.effect > max(NEGLIGIBLE, *(row.effect for row in most.values())):
        sentence += f" It rises by {number(-against.effect, 3)} without {noun} {named(against)}."
    return sentence


def part(result: Result, name: str, verb: str, among: str) -> str:
    """`verb` names the edit, as in "hiding it". `among` says what was measured, as in "Of the 14 tokens"."""
    table = measured_rows(result.tables[name])
    helping = _helping(table)
    if helping.empty:
        found = [f"{among}, none by itself lowers {_measure(result)} by more than {NEGLIGIBLE}."]
    else:
        top = helping.iloc[0]
        found = [f"{among}, the answer most needs {named(top)}: {verb} {_change(result, top.effect)}."]
        if isinstance(top.get("looks_at"), str):
            found.append(f"There it {_attends(top)}.")
        others = helping[1:3][lambda rows: rows.effect >= _ALSO_NAMED * top.effect]
        if len(others):
            are = "is" if len(others) == 1 else "are"
            found.append(f"Next {are} {listed(_with_effect(row) for _, row in others.iterrows())}.")
    against = table.loc[table.effect.idxmin()]
    if -against.effect > max(NEGLIGIBLE, _ALSO_NAMED * table.effect.max()):
        found.append(f"Without {named(against)}, {_measure(result)} rises by {number(-against.effect, 3)}.")
    return " ".join(found)


def writer(table: pd.DataFrame, first_token: str) -> str:
    """The head that adds most to the answer's logit by the direct path."""
    if "direct" not in table or not table.direct.max() > NEGLIGIBLE:
        return ""
    top = table.loc[table.direct.idxmax()]
    logits = number(top.direct, 3)
    sentence = f"By the direct path, {top.component} writes most for {quoted(first_token)} ({logits} in logits)"
    if isinstance(top.looks_at, str):
        sentence += f", and {_attends(top)}"
    return f"{sentence}."


def _measure(result: Result) -> str:
    return "the answer's log-probability" if result.summary["metric"] == "logprob" else "the logit difference"


def _attends(head: pd.Series) -> str:
    key = f"{quoted(head.looks_at)} at position {head.key_position:.0f}"
    return f"gives {percent(head.attention)} of its attention to {key}"


def _helping(table: pd.DataFrame) -> pd.DataFrame:
    table = measured_rows(table)
    return table[table.effect > NEGLIGIBLE].sort_values("effect", ascending=False, kind="stable")


def named(row: pd.Series) -> str:
    if "text" not in row:
        return f"{row.component} at position {row.position} ({quoted(row.token)})"
    return quoted(row.text) + (f" at position {row.position}" if row.component.startswith("token") else "")


def _with_effect(row: pd.Series) -> str:
    name = named(row) if "text" in row else f"{row.component} at position {row.position}"
    return f"{name} ({number(row.effect, 3)})"


def _change(result: Result, effect: float) -> str:
    before = result.summary["baseline"]
    after = before - effect
    if result.summary["metric"] != "logprob":
        return f"takes the logit difference from {number(before, 3)} to {number(after, 3)}"
    fall = f"a fall of {number(effect, 3)} in log-probability"
    return f"takes the answer's probability from {number(math.exp(before), 3)} to {number(math.exp(after), 3)}, {fall}"
