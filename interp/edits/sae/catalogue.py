"""What sae-lens's catalogue knows of some published SAEs that their own `cfg.json` does not say.

The facts are those of `pretrained_saes.yaml` in sae-lens 6.60 (MIT licence), for the releases in its own
layout. They are kept here so that an SAE gives the same numbers with or without sae-lens installed.
"""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Release:
    overrides: dict[str, Any] = field(default_factory=dict)
    """Fields that replace those of the config."""
    scales: dict[str, float] = field(default_factory=dict)
    """By folder, what activations were multiplied by in training."""


@dataclass(frozen=True)
class Origin:
    """What is known of one SAE from where it was published."""

    overrides: dict[str, Any]
    scale: float | None

    @classmethod
    def at(cls, repository: str, folder: str) -> "Origin":
        """The hub ignores the case of a repository's name."""
        releases = {name.lower(): release for name, release in RELEASES.items()}
        release = releases.get(repository.lower(), Release())
        return cls(release.overrides, release.scales.get(folder))


_CENTRED = {"model_from_pretrained_kwargs": {"center_writing_weights": True}}
RELEASES = {
    "jbloom/GPT2-Small-SAEs-Reformatted": Release(_CENTRED),
    "jbloom/GPT2-Small-Feature-Splitting-Experiment-Layer-8": Release(_CENTRED),
    "JoshEngels/Mistral-7B-Residual-Stream-SAEs": Release({"normalize_activations": "constant_norm_rescale"}),
    "jbloom/Gemma-2b-Residual-Stream-SAEs": Release(
        scales={"gemma_2b_blocks.12.hook_resid_post_16384": 0.21381938399317255}
    ),
    "tommmcgrath/gpt2-small-mlp-out-saes": Release(
        _CENTRED,
        scales={
            "sae_group_gpt2_blocks.0.hook_mlp_out_24576:v1": 1.049317316132615,
            "sae_group_gpt2_blocks.1.hook_mlp_out_24576:v0": 2.3693984005104283,
            "sae_group_gpt2_blocks.2.hook_mlp_out_24576:v0": 1.6411934982190302,
            "sae_group_gpt2_blocks.3.hook_mlp_out_24576:v0": 1.8958522157897557,
            "sae_group_gpt2_blocks.4.hook_mlp_out_24576:v0": 1.81673478700627,
            "sae_group_gpt2_blocks.5.hook_mlp_out_24576:v0": 1.550234472245924,
            "sae_group_gpt2_blocks.6.hook_mlp_out_24576:v0": 1.3237742807210804,
            "sae_group_gpt2_blocks.7.hook_mlp_out_24576:v0": 1.1042905114723296,
            "sae_group_gpt2_blocks.8.hook_mlp_out_24576:v1": 0.9123762783479742,
            "sae_group_gpt2_blocks.9.hook_mlp_out_24576:v0": 0.6955335635232373,
            "sae_group_gpt2_blocks.10.hook_mlp_out_24576:v0": 0.3619728926727644,
            "sae_group_gpt2_blocks.11.hook_mlp_out_24576:v2": 0.2851548652550073,
        },
    ),
}
CENTRED_MODELS = ("gpt2", "gpt2-small")
"""The `model_name` of every release whose centring only the catalogue knows."""


def origin_of(name: str) -> Origin | None:
    """From a name on the hub, or a folder in the hub's cache or in a copy of a known repository."""
    if not Path(name).is_dir():
        parts = name.strip("/").split("/")
        return Origin.at("/".join(parts[:2]), "/".join(parts[2:]))
    parts = list(Path(name).resolve().parts)
    for place, part in enumerate(parts):
        if part.startswith("models--") and parts[place + 1 : place + 2] == ["snapshots"]:
            repository = part.removeprefix("models--").replace("--", "/", 1)
            after_revision = parts[place + 3 :]
            return Origin.at(repository, "/".join(after_revision))
        for repository in RELEASES:
            if part.lower() == repository.partition("/")[2].lower():
                return Origin.at(repository, "/".join(parts[place + 1 :]))
    return None
