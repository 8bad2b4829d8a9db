"""`headwise features`."""

from argparse import BooleanOptionalAction, Namespace
from typing import Annotated

from analyses.common.commands import Command, Inputs, Outputs, Results
from analyses.features.compute import features
from interp.edits.sae.loading import load_sae
from interp.flags import Flag, passed_to
from interp.measure.metrics import OF_PAIRS


def run(
    inputs: Inputs,
    given: Namespace,
    centre: Annotated[
        bool | None,
        Flag(
            "Whether the SAE was trained on a centred stream. By default its config says.", action=BooleanOptionalAction
        ),
    ] = None,
    site: Annotated[
        str | None, Flag("What the SAE reads, such as L8.resid_post. By default its files say.", metavar="NAME")
    ] = None,
) -> Results:
    sae = load_sae(given.sae, inputs.model, centre=centre, site=site)
    data = inputs.data(pairs=given.metric in OF_PAIRS)
    return {"scores": features(inputs.model, data, **passed_to(features, given, sae=sae))}


def outputs(given: Namespace) -> Outputs:
    return Outputs(tables=["estimates", "top-examples", "promoted"])


COMMAND = Command(
    "Rank a sparse autoencoder's features, and measure the top ones by removing them.", features, run, outputs
)
