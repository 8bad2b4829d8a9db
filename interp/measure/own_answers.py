"""The model's own continuations, as the answers of examples that have none."""

from dataclasses import replace

from interp.backends.backend import Choice
from interp.backends.choice import choose_backend
from interp.data.batch import Batch
from interp.data.binding import for_model
from interp.data.ids import padded
from interp.errors import option
from interp.measure.generation import extended_for_text, generate
from interp.models.endings import end_tokens
from interp.models.model import AnyModel
from interp.models.opening import open_model
from interp.models.text import TokenizerCodec
from interp.models.tokens import PAD, unpadded


def with_own_answers(model: AnyModel, batch: Batch, limit: int, executor: Choice = "auto") -> Batch:
    """Greedy, and of up to `limit` tokens. They are the ids that the model wrote, never its text tokenised again."""
    model = open_model(model)
    batch = for_model(batch, model)
    lacking = (batch.answers[:, 0] == PAD).nonzero()[:, 0]
    if not len(lacking):
        note = f"Every row has an answer, so {option('generate', limit)} changed none."
        return replace(batch, warnings=(*batch.warnings, note))
    asked = batch[lacking]
    backend = choose_backend(model, extended_for_text(asked, limit, model.config), executor)
    written = generate(backend, asked, limit, title="Generating")
    ends = end_tokens(model, batch.codec) if isinstance(batch.codec, TokenizerCodec) else []
    answers = [unpadded(row) for row in batch.answers]
    texts = batch.to_frame().answer.tolist()
    for row, tokens in zip(lacking.tolist(), map(unpadded, written), strict=True):
        # Like any other answer it has no end token, unless that is all that the model wrote.
        answers[row] = tokens[:-1] if len(tokens) > 1 and tokens[-1] in ends else tokens
        texts[row] = batch.codec.decode(answers[row])
    topic = _topic(len(lacking), len(batch), limit)
    return replace(batch, answers=padded(answers), topic=topic).with_columns(answer=texts)


def _topic(own: int, rows: int, limit: int) -> str:
    what = "next token" if limit == 1 else f"greedy continuation, of up to {limit:,} tokens"
    if own < rows:
        return f"In {own:,} of the rows, the answer is the model's own {what}."
    return f"{'The' if rows == 1 else 'Each'} answer is the model's own {what}."
