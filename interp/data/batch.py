"""Examples as users hold them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Int
from torch import Tensor

from interp.data.columns import Columns, Described, one_for_each
from interp.data.header import written
from interp.data.ids import is_flat, is_one_id, kept, read_ids, rows_named
from interp.data.layout import Layout
from interp.data.roles import suggested_columns
from interp.errors import InputError, option, require_choice, shown
from interp.models.config import Config
from interp.models.feed import Feed
from interp.models.text import Codec, IdCodec, TokenizerCodec, labels_of
from interp.models.tokens import PAD, at_least_one_wide, joined, lengths, padded_to, stacked, trimmed, unpadded

_TOKEN_FIELDS = ("prompts", "answers", "wrong", "corrupt", "source")
_FLAT = (
    "`{name}` and `answers` are flat lists of {count} ids each, and are read as {count} examples of one token. Write "
    "one example as [[1, 2, 3]], or several as [[1], [2], [3]]."
)


@dataclass(frozen=True, eq=False, repr=False)
class Batch:
    """Prompts and their answers, as token ids. Get one from `read_prompts`, `load_dataset` or `Batch.from_tokens`.

    `batch[rows]` takes some rows: a number, a slice, a list of numbers, or one boolean for each row.

    Attributes:
        prompts: `[row, position]`, with short rows filled on the right with -1, as are the others.
        answers: What should follow each prompt. A row that has no answer is all -1.
        other_answers: Further answers that are right too, each laid out as `answers` is.
        wrong: Wrong answers, or None.
        corrupt: Corrupt prompts, or None.
        source: What an encoder reads, or None.
        warnings: What any result on these examples must say.
    """

    prompts: Int[Tensor, "row position"]
    """What comes before the answer. In an encoder-decoder, the decoder's start token and any output given to it."""
    answers: Int[Tensor, "row answer"]
    wrong: Int[Tensor, "row wrong"] | None = None
    corrupt: Int[Tensor, "row _"] | None = None
    """Stands in for `source` if there is one, else for `prompts`, and has the same lengths unless `keeps_unequal`."""
    source: Int[Tensor, "row source"] | None = None
    codec: Codec = field(default_factory=IdCodec)
    metric: str | None = None
    """The metric that suits these examples, if not the one that their fields suggest."""
    classes: Mapping[str, Sequence[int]] = field(default_factory=dict)
    """Named classes of tokens, for attention scores."""
    scale: tuple[int, ...] = ()
    """Tokens in rising order, if the answer is only the least of them that is right."""
    warnings: tuple[str, ...] = ()
    """What any result on these examples must say."""
    unmasked: tuple[str, ...] = ()
    """The fields that came as ids with no mask. They may hold a model's padding until `for_model` has seen them."""
    extras: Columns | None = None
    """What `columns` shows, and the named positions."""
    topic: str = ""
    """What the examples ask, in a sentence, for a report's first screen."""
    keeps_unequal: bool = False
    """Whether a corrupt prompt may have another length than its clean one."""
    other_answers: tuple[Int[Tensor, "row _"], ...] = ()
    """Each row's second right answer, its third, and so on. None begins with another, so their probabilities add."""

    def __post_init__(self) -> None:
        if self.extras is not None and len(self.extras) != len(self):  # `replace` has put in other examples
            object.__setattr__(self, "extras", None)

    @classmethod
    def from_tokens(
        cls,
        prompts: Any,
        answers: Any,
        *,
        wrong: Any = None,
        corrupt: Any = None,
        source: Any = None,
        mask: Any = None,
        unequal: Literal["error", "keep"] = "error",
    ) -> "Batch":
        """From tensors, arrays, lists or DataFrames of token ids, or a tokenizer's output, padded on either side.

        Rows may differ in length, and an answer may be one id. With one answer, a flat list of ids is one prompt.
        `mask` is 1 for tokens and 0 for padding, in the source if there is one, else in the prompts. With
        `unequal="keep"`, a corrupt prompt may have another length than its clean one.
        """
        require_choice("unequal", unequal, ("error", "keep"))
        optional = {"wrong": wrong, "corrupt": corrupt, "source": source}
        given = {"prompts": prompts, "answers": answers} | {name: x for name, x in optional.items() if x is not None}
        question = "prompts" if source is None else "source"
        read = _read_fields(given, question, mask)
        inputs, real = read[question]
        tensors: dict[str, Any] = {}
        for name, (tokens, own) in read.items():
            if len(tokens) != len(inputs):
                raise InputError(
                    f"there are {len(inputs)} rows of {question} but {len(tokens)} of {name}; "
                    "a flat list is one token a row, so write a single row as [[1, 2, 3]]"
                )
            if name == "corrupt" and own is None and real is not None and tokens.shape == inputs.shape:
                own = real | (tokens != inputs)  # padded as the clean prompts are, or else of another length
            tensors[name] = tokens = tokens if own is None else kept(tokens, own)
            negative = ((tokens >= 0) != (torch.arange(tokens.shape[1]) < lengths(tokens)[:, None])).any(1)
            if (odd := negative | (lengths(tokens) == 0)).any():
                raise InputError(f"{rows_named(odd)} of {name}: a row is empty or holds a negative token id")
        unmasked = tuple(name for name, (_, own) in read.items() if own is None)
        ambiguous = len(inputs) > 1 and is_flat(given[question]) and is_flat(answers)
        warnings = (_FLAT.format(name=question, count=len(inputs)),) if ambiguous else ()
        batch = cls(**tensors, unmasked=unmasked, warnings=warnings, keeps_unequal=unequal == "keep")
        batch.check_pairs()
        return batch

    @classmethod
    def unanswered(cls, inputs: Int[Tensor, "row position"], codec: Codec, config: Config) -> "Batch":
        """Inputs laid out for the model, with no answers."""
        answers = torch.full((len(inputs), 1), PAD)
        if not config.has_encoder:
            return cls(inputs, answers, codec=codec)
        if (start := codec.special("start")) is None:
            raise InputError("this encoder-decoder names no token to start its decoder with; use Batch.from_tokens")
        opening = [start, *(codec.target_prefix if isinstance(codec, TokenizerCodec) else ())]
        return cls(torch.tensor(opening).repeat(len(inputs), 1), answers, source=inputs, codec=codec)

    def __len__(self) -> int:
        return len(self.prompts)

    def __repr__(self) -> str:
        lines = [self.headline]
        if len(self):
            first = self[0]
            parts = {"clean": first.inputs, "corrupt": first.corrupt, "answer": first.answers, "wrong": first.wrong}
            for name, tokens in parts.items():
                as_text = self.codec.show if name in ("clean", "corrupt") else self.codec.decode
                if tokens is not None and (ids := unpadded(tokens[0])):
                    lines.append(f"  {name + ':':<9}{_shortened(as_text(ids))!r}")
            if columns := [str(name) for name in self.columns if name not in parts]:
                lines.append(f"  columns: {_shortened(', '.join(columns))}")
        return "\n".join([*lines, *(f"Warning: {warning}" for warning in self.warnings)])

    @property
    def headline(self) -> str:
        """How many examples there are, and how long."""
        if not len(self):
            return "Batch of no examples"
        shortest, longest = (int(size) for size in lengths(self.inputs).aminmax())
        sizes = f"{shortest:,}" if shortest == longest else f"{shortest:,} to {longest:,}"
        count = "1 example" if len(self) == 1 else f"{len(self):,} examples"
        several = ", with several right answers" if self.other_answers else ""
        return f"Batch of {count} of {sizes} tokens{several}"

    def __getitem__(self, rows: Any) -> "Batch":
        """By a row's number, a slice, or a sequence of numbers or of one boolean a row."""
        try:
            index = _row_index(rows, len(self))
            taken: dict[str, Any] = {name: trimmed(tokens[index]) for name, tokens in self._tokens().items()}
        except (IndexError, TypeError, ValueError) as error:
            raise _NoSuchRows(
                f"cannot take {shown(rows)} from a batch of {len(self)} rows; give a number from {-len(self)} to "
                f"{len(self) - 1}, a slice, a list of numbers, or one boolean for each row"
            ) from error
        taken["answers"] = at_least_one_wide(taken["answers"])
        others = [trimmed(tokens[index]) for tokens in self.other_answers]
        taken["other_answers"] = tuple(tokens for tokens in others if tokens.numel())
        return replace(self, **taken, extras=self.extras and self.extras[index])

    @property
    def columns(self) -> pd.DataFrame:
        """The columns that came with the examples, such as a prompt file's. A task has its own."""
        return self.described.to_frame()

    @property
    def described(self) -> Columns:
        return Columns.of(Described(self.inputs, self.codec)) if self.extras is None else self.extras

    @property
    def answered(self) -> bool:
        """Whether every row has an answer."""
        return bool((self.answers[:, 0] != PAD).all())

    def check_answered(self, what: str) -> None:
        if self.answered:
            return
        rows = self.described.named(self.answers[:, 0] == PAD)
        column = suggested_columns([str(name) for name in self.columns]).get("answer", "answer")
        guess = "" if column == "answer" else f" (perhaps with {written({'answer': column})})"
        raise InputError(
            f"{what} needs an answer for each example, and there is none in {rows}. Read the prompts with an `answer` "
            f"column{guess} or a final assistant turn, or with {option('generate', 'N')} for the model's own"
        )

    def layout(self, row: int) -> Layout:
        """One example's prompt as text, with where its turns and characters stand among its tokens."""
        described = self.described
        return described.source.layout(int(described.rows[row]))

    def with_columns(self, **columns: Any) -> "Batch":
        """With more columns, each a value for every example, to split results by or to name positions."""
        added = {name: one_for_each(f"the column {name}", values, len(self)) for name, values in columns.items()}
        return replace(self, extras=self.described.alone(given=self.columns.assign(**added)))

    def to_frame(self) -> pd.DataFrame:
        """Each example as text, `clean` and `answer`, with its other columns."""
        own = self.columns
        texts = {"clean": (self.codec.show, self.inputs), "answer": (self.codec.decode, self.answers)}
        lacking = {
            name: [show([token for token in row if token != PAD]) for row in tokens.tolist()]
            for name, (show, tokens) in texts.items()
            if name not in own
        }
        return own.assign(**lacking)[[*texts, *(name for name in own if name not in texts)]]

    def on(self, device: torch.device) -> "Batch":
        moved: dict[str, Any] = {name: tokens.to(device) for name, tokens in self._tokens().items()}
        return replace(self, **moved, other_answers=tuple(tokens.to(device) for tokens in self.other_answers))

    @property
    def inputs(self) -> Int[Tensor, "row position"]:
        """The question: the source if there is one, else the prompt."""
        return self.prompts if self.source is None else self.source

    @property
    def begins_with_bos(self) -> bool:
        """Whether every prompt does."""
        return (bos := self.codec.special("bos")) is not None and bool((self.prompts[:, 0] == bos).all())

    def corrupted(self) -> "Batch":
        """The corrupt prompts, with the clean ones' answers, columns and named positions."""
        if self.corrupt is None:
            raise InputError("this analysis needs corrupt prompts: a `corrupt` column, or a task's pairs()")
        extras = self.described.of_corrupt(self.corrupt) if self.keeps_unequal else self.described
        if self.source is None:
            return replace(self, prompts=self.corrupt, corrupt=None, extras=extras)
        return replace(self, source=self.corrupt, corrupt=None, extras=extras)

    @property
    def unequal_pairs(self) -> Bool[Tensor, " row"]:
        """The rows whose corrupt prompt has another length than the clean one."""
        return lengths(self.inputs if self.corrupt is None else self.corrupt) != lengths(self.inputs)

    def check_equal_pairs(self, what: str) -> None:
        """For what puts each token of a corrupt prompt in the place of a clean one."""
        if self.unequal_pairs.any():
            raise InputError(
                f"{what} needs clean and corrupt prompts with the same number of tokens, and they differ in "
                f"{self.described.named(self.unequal_pairs)}. Reword them, or leave them out; patch takes them at "
                "last or at named positions"
            )

    def with_wrong_rows(self) -> "Batch":
        """Every row, and then every row again with its wrong answer as the answer."""
        assert self.wrong is not None
        twice = self[torch.arange(len(self)).repeat(2)]
        return replace(twice, answers=stacked(self.answers, self.wrong), wrong=None, other_answers=())

    def with_each_answer(self, right: int, wrong: bool) -> "Batch":
        """Every row once for each of so many right answers, and then for its wrong one, each as the only answer.

        A row that lacks one has its first answer again.
        """
        lacking = [self.answers] * right
        answers = [self.answers, *self.other_answers, *lacking][:right]
        if wrong:
            answers.append(self.answers if self.wrong is None else self.wrong)
        tokens = stacked(*answers)
        first = padded_to(self.answers, tokens.shape[1]).repeat(len(answers), 1)
        repeated = self[torch.arange(len(self)).repeat(len(answers))]
        wrong_answers = None if wrong else repeated.wrong
        tokens = torch.where(tokens[:, :1] == PAD, first, tokens)
        return replace(repeated, answers=tokens, wrong=wrong_answers, other_answers=())

    def with_first_answers(self, what: str) -> "Batch":
        """For an analysis that can explain only one answer a row."""
        if not self.other_answers:
            return self
        rows = self.described.named(self.other_answers[0][:, 0] != PAD)
        warning = f"There are several right answers in {rows}, and {what} uses the first alone."
        return replace(self, other_answers=(), warnings=(*self.warnings, warning))

    def feed(self, config: Config, device: torch.device | str = "cpu") -> Feed:
        """One forward pass over these examples, with the answers teacher-forced."""
        prompt_lengths = lengths(self.prompts)
        forced = self.answers[:, :-1].masked_fill(self.answers[:, 1:] == PAD, PAD)
        tokens = joined(self.prompts, forced)
        if config.architecture == "classifier":
            scored = torch.arange(tokens.shape[1]).expand_as(tokens)
        elif config.architecture == "masked":
            blanks = tokens == (PAD - 1 if (mask := self.codec.special("mask")) is None else mask)
            if (blanks.sum(1) != 1).any():
                raise InputError("each prompt for a masked language model must hold its mask token exactly once")
            scored = blanks.nonzero()[:, 1:]
        else:
            scored = prompt_lengths[:, None] - 1 + torch.arange(self.answers.shape[1])
            scored = scored.minimum(lengths(tokens)[:, None] - 1)
        source = None if self.source is None else self.source.to(device)
        feed = Feed(tokens.to(device), scored.to(device), prompt_lengths.to(device), source)
        described = self.described
        return replace(feed, spans=described.ranges, span_rows=described.rows.to(device))

    def labels(self, tokens: Int[Tensor, " position"]) -> list[str]:
        return labels_of(self.codec, unpadded(tokens))

    def chunks(self, config: Config, tokens: int) -> Iterator[Int[Tensor, " row"]]:
        """Row numbers in groups of like length, each about `tokens` tokens in all.

        Where padding could be seen, a group's questions have one length, so no result depends on a mask.
        """
        questions = lengths(self.inputs)
        total = lengths(self.prompts) + self._scored_tokens - 1 + (0 if self.source is None else questions)
        partners = questions if self.corrupt is None else lengths(self.corrupt)
        total += (partners - questions).clamp(min=0)
        total *= 1 + len(self.other_answers)  # each takes a run of its own
        groups = [torch.arange(len(self))]
        if not config.pads_freely:
            kinds = torch.stack([questions, partners], 1).unique(dim=0, return_inverse=True)[1]
            groups = [(kinds == kind).nonzero()[:, 0] for kind in kinds.unique()]
        for rows in groups:
            rows = rows[total[rows].argsort(descending=True, stable=True)]
            while len(rows):
                count = max(1, tokens // int(total[rows[0]]))
                yield rows[:count]
                rows = rows[count:]

    def check_pairs(self) -> None:
        if not self.keeps_unequal and (uneven := self.unequal_pairs).any():
            raise InputError(
                f"{rows_named(uneven)}: the clean and corrupt prompts differ in length, "
                "but must have the same number of tokens"
            )

    def check_fits(self, config: Config) -> None:
        """Refuse examples that this model cannot read or answer."""
        if not len(self):
            raise InputError("there are no examples")
        if config.has_encoder != (self.source is not None):
            raise InputError("an encoder-decoder needs examples with a source, and no other model takes them")
        for name, tokens in self._tokens().items():
            limit = config.outputs if name in ("answers", "wrong") else config.d_vocab
            if tokens.max() >= limit:
                raise InputError(f"{name} hold token {int(tokens.max())}, but this model's ids end at {limit - 1}")
        if any(tokens.max() >= config.outputs for tokens in self.other_answers):
            raise InputError(f"other_answers hold a token past this model's last id, {config.outputs - 1}")
        answers = self._scored_tokens
        answers = answers if self.wrong is None else answers.maximum(lengths(self.wrong))
        if answers.max() > 1 and not config.generates:
            raise InputError(
                f"row {int(answers.argmax()) + 1}: an answer has several tokens, but this model is not a causal "
                "decoder and can be scored on one only"
            )
        needed = (lengths(self.prompts) + answers - 1).maximum(lengths(self.inputs))
        if self.corrupt is not None:
            needed = needed.maximum(lengths(self.corrupt) + (answers - 1 if self.source is None else 0))
        if needed.max() > config.n_ctx:
            raise InputError(
                f"row {int(needed.argmax()) + 1} needs {int(needed.max())} tokens, "
                f"more than the model's context of {config.n_ctx}"
            )

    @property
    def _scored_tokens(self) -> Int[Tensor, " row"]:
        """Of each row's longest right answer."""
        return torch.stack([lengths(tokens) for tokens in (self.answers, *self.other_answers)]).amax(0).clamp(min=1)

    def _tokens(self) -> dict[str, Tensor]:
        return {name: getattr(self, name) for name in _TOKEN_FIELDS if getattr(self, name) is not None}


class _NoSuchRows(InputError, IndexError):
    """An IndexError too, since that is what ends a loop over a batch."""


def _shortened(text: str) -> str:
    return text if len(text) <= 100 else f"{text[:35]} \u2026 {text[-60:]}"


def _read_fields(given: Mapping[str, Any], question: str, mask: Any) -> dict[str, tuple[Tensor, Tensor | None]]:
    """Each field's ids and mask, the question's first. A single id serves every row."""
    answers = given["answers"]
    read_answers = None if is_one_id(answers) else read_ids(answers, "answers")
    if is_flat(given[question]) and (read_answers is None or len(read_answers[0]) == 1):
        given = {name: [rows] if is_flat(rows) else rows for name, rows in given.items()}
        mask = [mask] if is_flat(mask) else mask
    read = {question: read_ids(given[question], question, mask)}
    count = len(read[question][0])
    for name, rows in given.items():
        if name == "answers" and read_answers is not None:
            read[name] = read_answers
        elif name != question:
            read[name] = read_ids([rows] * count if is_one_id(rows) else rows, name)
    return read


def _row_index(rows: Any, count: int) -> Tensor | slice:
    if isinstance(rows, slice):  # torch takes no negative step
        return rows if rows.step is None else torch.tensor(range(count)[rows], dtype=torch.long)
    if isinstance(rows, Tensor) and rows.ndim == 1 and rows.dtype in (torch.long, torch.bool):
        return rows
    array = np.array(rows.cpu() if isinstance(rows, Tensor) else rows)
    is_mask = array.dtype == bool and array.ndim == 1
    if isinstance(rows, tuple) or array.ndim > 1 or not (is_mask or array.dtype.kind in "iu" or not array.size):
        raise TypeError(array.dtype)
    return torch.from_numpy(array if is_mask else array.astype(np.int64).reshape(-1))


def first_difference(batch: Batch) -> tuple[Batch, Bool[Tensor, " row"]]:
    """Scored on the first token at which the right and wrong answers differ; what they share joins the prompt.

    Also the rows that have such a token: in the others, one answer is the start of the other.
    """
    assert batch.wrong is not None
    right, wrong = stacked(batch.answers, batch.wrong).chunk(2)
    first = (right != wrong).int().argmax(1, keepdim=True)
    shared = right.masked_fill(torch.arange(right.shape[1]) >= first, PAD)
    corrupt = batch.corrupt if batch.corrupt is None or batch.source is not None else joined(batch.corrupt, shared)
    right = right.gather(1, first)
    wrong = wrong.gather(1, first)
    decided = ((right != wrong) & (right != PAD) & (wrong != PAD))[:, 0]
    return replace(batch, prompts=joined(batch.prompts, shared), answers=right, wrong=wrong, corrupt=corrupt), decided
