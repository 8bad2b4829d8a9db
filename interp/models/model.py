"""An opened model: one typed value, whatever kind of object the user gave."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import cached_property
from typing import Any, Protocol, TypeAlias

import torch
from torch import Tensor

from interp.errors import InputError
from interp.models.config import Config
from interp.models.feed import Feed
from interp.models.fields import Use
from interp.models.sites import Site
from interp.models.text import Codec
from interp.models.weight_names import State

AnyModel: TypeAlias = object
"""Whatever `open_model` takes: a TransformerLens model, a Hugging Face one, or one that is open already."""


class SavedWork(Protocol):
    def entry(self, *arguments: object) -> Any:
        """What is saved of the work that these arguments decide."""


class Model(ABC):
    """Each kind of model has a subclass in `adapters/`. The defaults are those of a model that its config defines.

    A model is opened anew for each call, so what it remembers here cannot outlast a change by the user.
    """

    journal: SavedWork | None = None
    """Where long work on this model is saved as it goes."""
    workers: Any = None
    """The `Workers` over which long work on this model is spread, if any."""
    is_defined_by_config: bool = True
    """Whether the engine's arithmetic is the model's own, so that nothing about it needs checking."""
    has_hooks: bool = True
    """Whether it has hook points and a forward pass. If not, only the engine runs it."""

    def with_journal(self, journal: SavedWork) -> "Model":
        saving = copy.copy(self)
        saving.journal = journal
        return saving

    def with_workers(self, workers: object) -> "Model":
        spreading = copy.copy(self)
        spreading.workers = workers
        return spreading

    # What it is

    @cached_property
    def config(self) -> Config:
        return self._read_config()

    @abstractmethod
    def _read_config(self) -> Config: ...

    @property
    def name(self) -> str | None:
        return None

    @property
    def warnings(self) -> list[str]:
        """What any result on this model must say."""
        return []

    @abstractmethod
    def content(self) -> object:
        """Everything that decides its output, as plain values and tensors."""

    def snapshot(self) -> object | None:
        """Cheap to take, and changes when the model does. None if a change might not show."""
        return None

    # Its tensors

    @abstractmethod
    def tensors(self) -> State:
        """As views where it keeps them so, under TransformerLens 3's names. Those kept in another form are absent.

        All are on its `device`, but for the layers' matrices of a model that is spread over several.
        """

    @abstractmethod
    def _any_weight(self) -> Tensor: ...

    @property
    def device(self) -> torch.device:
        return self._any_weight().device

    @property
    def dtype(self) -> torch.dtype:
        """How its weights are stored."""
        return self._any_weight().dtype

    @property
    def computes_in_half(self) -> bool:
        return False

    # Its text

    @cached_property
    def codec(self) -> Codec:
        return self._read_codec()

    @abstractmethod
    def _read_codec(self) -> Codec: ...

    @property
    def lens_tokenizer(self) -> Any:
        """TransformerLens's copy of the tokenizer, if any. It may have special tokens that the codec's lacks."""
        return None

    @property
    def padding_token(self) -> int | None:
        """The one that its config names."""
        return None

    @property
    def stop_tokens(self) -> list[int]:
        """Those at which its own generation settings stop."""
        return []

    # What may be worked out from its weights

    def obstacle(self, use: Use) -> str | None:
        """The field of its config that rules out this use, in words. For the engine, see also `rotary_switch`."""
        return None

    @property
    def rotary_switch(self) -> int | None:
        """The length past which LongRoPE takes other frequencies, which the engine does not."""
        return None

    def score_divisor(self, layer: int) -> float:
        """What the product of a query and a key at the same position is divided by."""
        return self.config.attn_scale or self.config.d_head**0.5

    # Its hooks

    @property
    def module(self) -> Any:
        """The TransformerLens model."""
        raise InputError("this model is a run's tensors alone, and has no hooks; use run.model")

    @property
    def inner(self) -> Any:
        """The module that holds the weights and does the work."""
        return self.module

    @cached_property
    def hook_points(self) -> Mapping[str, Any]:
        """By name. A bridge makes this table anew each time that it is asked."""
        return self.module.hook_dict

    @property
    def can_edit_resid_mid(self) -> bool:
        """Whether what a hook returns at `resid_mid` reaches all that follows."""
        return True

    def has_wide_norm(self, site: Site) -> bool:
        """Whether one norm spans all heads' queries or keys, as in OLMo 2. Before it, an edit to one head moves all."""
        return False

    def has_gate_beside(self, site: Site) -> bool:
        """Whether the site's hook has each head's query and then its output gate, as in Qwen3.5."""
        return False

    def scale_after_hook(self, site: Site) -> float:
        """What the block multiplies a mixer's output by, between its hook and the stream."""
        return 1.0

    def reads_heads_at_norms(self) -> bool:
        """Whether `q`, `k` and `v` are the inputs of their norms. Gemma 4 may take keys and values from one matrix."""
        return False

    def experts_module(self, layer: int) -> torch.nn.Module:
        """Of a layer whose experts can be named."""
        raise NotImplementedError

    def has_user_hooks(self) -> bool:
        return False

    def torch_modules(self) -> list[torch.nn.Module]:
        return list(self.module.modules())

    def forward(self, feed: Feed) -> Tensor:
        """Its own forward pass. Padding goes in as token 0, where no real token can see it."""
        tokens = feed.tokens.clamp(min=0)
        if feed.source is None:
            return self.module(tokens)
        return self._forward_with_source(feed.source, tokens)

    def _forward_with_source(self, source: Tensor, tokens: Tensor) -> Tensor:
        return self.module(source, tokens)
