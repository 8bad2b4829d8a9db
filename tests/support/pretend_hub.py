"""The Hugging Face hub, answered from folders without a socket."""

import hashlib
import importlib
from contextlib import contextmanager

import huggingface_hub
import pytest
from huggingface_hub import constants
from huggingface_hub.utils import _http

http = importlib.import_module("httpx2" if hasattr(_http, "httpx2") else "httpx")
COMMIT = "1" * 40


@contextmanager
def pretend_hub(root, cache, fault=lambda request, content: None):
    """`root/owner/repository` is served. `fault` may raise, or give another response."""

    def answer(request):
        repository, resolves, rest = request.url.path.lstrip("/").partition("/resolve/")
        path = root / repository / rest.partition("/")[2]
        if not resolves and "/tree/" in repository:
            return http.Response(200, json=[])
        if not resolves:
            return http.Response(200, json={"id": repository, "sha": COMMIT, "siblings": []})
        if not path.is_file():
            return http.Response(404, headers={"X-Error-Code": "EntryNotFound", "X-Repo-Commit": COMMIT})
        content = path.read_bytes()
        headers = {
            "X-Repo-Commit": COMMIT,
            "ETag": hashlib.sha1(content).hexdigest(),
            "Content-Length": str(len(content)),
        }
        whole = http.Response(200, headers=headers, content=b"" if request.method == "HEAD" else content)
        return fault(request, content) or whole

    factory = _http._GLOBAL_CLIENT_FACTORY
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(constants, "HF_HUB_CACHE", str(cache))
        patch.setattr(constants, "HF_HUB_OFFLINE", False)
        patch.setattr("time.sleep", lambda _: None)  # between retries
        huggingface_hub.set_client_factory(lambda: http.Client(transport=http.MockTransport(answer), trust_env=False))
        try:
            yield
        finally:
            huggingface_hub.set_client_factory(factory)
