"""A download that fails is an error that names the cause, and can be tried again."""

import errno

import families
import pytest
import torch
from models import random_model
from pretend_hub import http, pretend_hub
from saved_saes import saved

import headwise as hw

pytestmark = pytest.mark.lens


def cut_off(request, content):
    def stream():
        yield content[:10]
        raise http.RemoteProtocolError("peer closed connection without sending complete message body")

    return http.Response(200, content=stream()) if request.method == "GET" else None


def raising(error, method=None):
    def fault(request, _):
        if method in (None, request.method):
            raise error

    return fault


FAULTS = {
    "cut off": (cut_off, r"the download broke off \(peer closed connection"),
    "reset": (raising(http.ReadError("Connection reset by peer"), "GET"), r"broke off \(Connection reset by peer"),
    "unreachable": (raising(http.ConnectError("Name or service not known")), "the hub cannot be reached"),
    "overloaded": (lambda *_: http.Response(503), "the hub answered with the error 503"),
    "gated": (lambda *_: http.Response(401, headers={"X-Error-Code": "GatedRepo"}), "it is gated. Ask for access"),
    "full disk": (raising(OSError(errno.ENOSPC, "No space left on device"), "GET"), "disk that holds .*cache is full"),
}


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    root = tmp_path_factory.mktemp("hub")
    original = families.save(root / "lab" / "tiny", "llama")
    return root, original, saved(root / "lab" / "saes" / "layer0")


def at(file, fault):
    return lambda request, content: fault(request, content) if request.url.path.endswith(file) else None


@pytest.mark.parametrize(
    ("file", "fault"),
    [*(("model.safetensors", fault) for fault in FAULTS), ("/config.json", "cut off"), ("tokenizer.json", "cut off")],
)
def test_a_model(published, tmp_path, file, fault):
    root, original, _ = published
    failure, cause = FAULTS[fault]
    with (
        pretend_hub(root, tmp_path / "cache", at(file, failure)),
        pytest.raises(hw.InputError, match=f"cannot load the model 'lab/tiny': .*{cause}"),
    ):
        hw.load_pretrained("lab/tiny")
    with pretend_hub(root, tmp_path / "cache"):
        tokens = torch.tensor([[5, 6, 7]])
        torch.testing.assert_close(hw.load_pretrained("lab/tiny")(tokens), original(tokens).logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize("fault", [fault for fault in FAULTS if fault != "gated"])
def test_an_sae(published, tmp_path, fault):
    root, _, theirs = published
    failure, cause = FAULTS[fault]
    with (
        pretend_hub(root, tmp_path / "cache", at("sae_weights.safetensors", failure)),
        pytest.raises(hw.InputError, match=f"the SAE lab/saes/layer0: .*{cause}"),
    ):
        hw.load_sae("lab/saes/layer0", random_model())
    with pretend_hub(root, tmp_path / "cache"):
        assert torch.equal(hw.load_sae("lab/saes/layer0", random_model()).W_dec, theirs.W_dec)
