"""What a graph's tables refer to: the prompt's tokens, the model's layers and the answer."""

from dataclasses import dataclass

from interp.models.sites import parse_name

ANSWER = "answer"
"""The name of the answer's node."""


@dataclass(frozen=True, kw_only=True)
class Setting:
    """A graph is laid out on a grid, with a column for each token and a row for each layer. An encoder's come first."""

    model: str | None
    prompt: str
    tokens: list[str]
    """All that the model reads, which includes each token of the answer but its last."""
    token_ids: list[int]
    begins_with_bos: bool
    source_length: int
    encoder_layers: int
    layers: int
    answer: list[str]
    answer_ids: list[int]
    wrong: str | None
    """The wrong answer, if the answer's node is the difference from its logit."""
    metric: str
    """What the effects are drops in."""

    def column(self, component: str, position: int) -> int:
        return position if component.startswith("enc.") else self.source_length + position

    def row(self, component: str) -> int:
        """From -1 for the embeddings to one past the last layer for the answer."""
        part = parse_name(component)
        if part is None:
            return self.encoder_layers + self.layers
        if part.embed:
            return -1
        return part.site.layer if part.site.stack == "enc" else self.encoder_layers + part.site.layer
