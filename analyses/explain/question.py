"""The one example that is explained: a prompt, and the user's answer or else the model's own."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeAlias

from analyses.common.evaluator import Evaluator
from analyses.common.evidence import answer_labels
from interp.backends.backend import Choice
from interp.data.batch import Batch
from interp.data.binding import for_model
from interp.data.messages import is_conversation
from interp.data.promptfile import Row, conversation_row
from interp.data.prompts import encode_rows
from interp.errors import InputError, option, shown
from interp.measure.own_answers import with_own_answers
from interp.models.chat import Message
from interp.models.model import Model
from interp.models.text import IdCodec, TokenizerCodec
from interp.models.tokens import unpadded

Prompt: TypeAlias = str | Sequence[Message] | Batch

_REPLY_TOKENS = 32
_TRAILING_SPACE = (
    "The prompt ends with a space. Most tokenizers join a space to the word after it, so the model reads this one as a "
    "token by itself, and may predict something odd. If you did not mean that, remove it."
)


@dataclass(frozen=True, eq=False)
class Question:
    """As the model reads it, with each token's text."""

    batch: Batch
    inputs: list[str]
    """The prompt or, in an encoder-decoder, the source."""
    fed: list[str]
    """What the stack that gives the output reads, with all but the last token of the answer."""
    answer_labels: list[str]
    answer_position: int
    """The position that predicts the answer's first token. In a classifier, which pools them all, the last."""
    first_position: int
    """1 where attention rests on position 0, which is then never edited; else 0."""
    is_causal: bool

    @classmethod
    def of(cls, evaluator: Evaluator) -> "Question":
        batch = evaluator.batch
        config = evaluator.config
        feed = batch.feed(config)
        is_of_task = not isinstance(batch.codec, TokenizerCodec | IdCodec)
        rests_on_first = config.pads_freely and (batch.begins_with_bos or not is_of_task)
        return cls(
            batch=batch,
            inputs=batch.labels(batch.inputs[0]),
            fed=batch.labels(feed.tokens[0]),
            answer_labels=answer_labels(evaluator, unpadded(batch.answers[0])),
            answer_position=int(feed.scored[0, -1 if config.architecture == "classifier" else 0]),
            first_position=int(rests_on_first and batch.inputs.shape[1] > 1),
            is_causal=config.causal,
        )

    @property
    def has_text(self) -> bool:
        return isinstance(self.batch.codec, TokenizerCodec)

    @property
    def is_chat(self) -> bool:
        return _is_chat(self.batch)

    @cached_property
    def answer(self) -> str:
        return self.batch.codec.decode(unpadded(self.batch.answers[0])) or self.answer_labels[0]

    def labels(self, on_source: bool) -> list[str]:
        return self.inputs if on_source else self.fed

    def spaced(self, tokens: Sequence[str]) -> list[str]:
        """For running text. Tokens that are not pieces of text need a space between them."""
        return list(tokens) if self.has_text else [f" {token} " for token in tokens]

    def positions(self, on_source: bool) -> tuple[int, ...]:
        """Those at which heads and neurons are edited."""
        return tuple(range(self.first_position, len(self.labels(on_source))))


def example_of(
    model: Model,
    prompt: Prompt,
    answer: str | None,
    wrong: str | None,
    generate: int | None,
    executor: Choice,
    **reading: Any,
) -> Batch:
    """One row, with an answer. `reading` has the options of `encode_rows`."""
    if isinstance(prompt, Batch):
        batch = _only_row(for_model(prompt, model), answer, wrong, reading)
    else:
        batch = _read(model, _row(prompt, _text("answer", answer), _text("wrong", wrong)), reading)
    if batch.answered:
        if generate is not None:
            raise InputError(f"there is an answer already, so leave out {option('generate', generate)}")
        return batch
    own = with_own_answers(model, replace(batch, wrong=None), generate or _usual_length(batch), executor)
    if batch.wrong is not None and unpadded(batch.wrong[0]) == unpadded(own.answers[0]):
        raise InputError(
            f"`wrong` is the model's own answer, {shown(batch.codec.decode(unpadded(own.answers[0])))}; to compare it "
            f"with another, give that as {option('answer', 'TEXT')}"
        )
    return for_model(replace(own, wrong=batch.wrong), model)


def _text(name: str, given: object) -> str:
    """A whole number is a token's id, or a task's answer."""
    if given is None:
        return ""
    if not isinstance(given, str | int) or isinstance(given, bool) or given == "":
        raise InputError(f"`{name}` must be text that is not empty, not {shown(given)}")
    return str(given)


def _row(prompt: object, answer: str, wrong: str) -> Row:
    if is_conversation(prompt):
        return conversation_row("the conversation", prompt, answer, "", wrong)
    if not isinstance(prompt, str):
        raise InputError(
            f"explain takes one prompt: a text, a list of messages, or a Batch of one example; not {shown(prompt)}"
        )
    if not prompt.strip():
        raise InputError("the prompt is empty")
    return Row("the prompt", prompt, answer, wrong=wrong or None)


def _read(model: Model, row: Row, reading: dict[str, Any]) -> Batch:
    """A wrong answer with no right one is tokenised as if it were the answer, and then moved."""
    only_wrong = row.wrong is not None and not row.answer
    try:
        batch = encode_rows([replace(row, answer=row.wrong or "", wrong=None) if only_wrong else row], model, **reading)
    except InputError as error:
        raise InputError(str(error).removeprefix(f"{row.place}: ")) from error
    if only_wrong:
        batch = replace(batch, answers=batch.answers.new_full((1, 1), -1), wrong=batch.answers)
    if isinstance(batch.codec, TokenizerCodec) and not _is_chat(batch) and model.config.pads_freely:
        ends_with_space = batch.labels(batch.prompts[0])[-1] == " " and row.clean.endswith(" ")
        if ends_with_space and not row.answer:
            batch = replace(batch, warnings=(*batch.warnings, _TRAILING_SPACE))
    return for_model(batch, model)


def _only_row(batch: Batch, answer: str | None, wrong: str | None, reading: dict[str, Any]) -> Batch:
    if len(batch) != 1:
        raise InputError(f"explain takes one example, and this batch has {len(batch):,}; choose one, as in data[0]")
    if answer is not None or wrong is not None or any(reading[name] for name in ("chat", "system", "chat_options")):
        raise InputError("this example is tokenised already; give its answers and options to read_prompts")
    return replace(batch, corrupt=None).with_first_answers("explain")


def _usual_length(batch: Batch) -> int:
    """A reply, a task's whole answer, or else the next token."""
    if hasattr(batch.codec, "answer_limits"):
        return int(batch.codec.answer_limits(batch)[0])
    return _REPLY_TOKENS if _is_chat(batch) or batch.source is not None else 1


def _is_chat(batch: Batch) -> bool:
    return isinstance(batch.codec, TokenizerCodec) and batch.codec.chat is not None
