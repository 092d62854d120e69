"""Checks the settings of a chat model that runs on a server: an `engine`, or one at a `url`."""

import re
from typing import Any
from urllib.parse import urlsplit

_NEEDS = {"engine_args": "engine", "api_key_env": "url"}
_OWN_BATCHES = "the server makes its own batches. max_batch_rows sets the rows in flight"
_NOT_WITH_URL = {
    "engine": "an engine is started by the worker, and a url names a server that is running",
    "precision": "the server has chosen it",
    "trust_remote_code": "no model is loaded here",
    "max_batch_tokens": _OWN_BATCHES,
}
_NOT_WITH_ENGINE = {
    "replicas": "one engine fills the device. max_batch_rows sets the rows in flight",
    "max_batch_tokens": _OWN_BATCHES,
}
_NOT_WITH_LLAMA_CPP = {
    "precision": "the GGUF file has its own",
    "trust_remote_code": "a GGUF file has no code",
}


def is_gguf(source: object) -> bool:
    """A file on the hub may be followed by @ and a revision."""
    return isinstance(source, str) and bool(re.search(r"\.gguf(@[\w./-]+)?$", source, re.I))


def require_consistent(given: dict[str, Any]) -> None:
    """`given` holds the settings that differ from their defaults. Raises `ValueError`."""
    for name, needed in _NEEDS.items():
        if name in given and needed not in given:
            raise ValueError(f"{name} does nothing without {needed}")
    if "url" in given:
        _refuse(given, "url", _NOT_WITH_URL)
        _require_base_url(given["url"])
    if "engine" in given:
        _refuse(given, "engine", _NOT_WITH_ENGINE)
    if given.get("engine") == "llama.cpp":
        _refuse(given, "llama.cpp", _NOT_WITH_LLAMA_CPP)
    # The value is not quoted, as it may be the key itself.
    if not re.fullmatch(r"[A-Z_][A-Z0-9_]*", given.get("api_key_env", "_")):
        raise ValueError(
            "api_key_env takes the name of an environment variable, in capitals, such as "
            '"OPENAI_API_KEY". Put the key itself in that variable'
        )


def _refuse(given: dict[str, Any], what: str, reasons: dict[str, str]) -> None:
    for name, reason in reasons.items():
        if name in given:
            raise ValueError(f"{name} does not go with {what}: {reason}")


def _require_base_url(url: str) -> None:
    """No message quotes the URL, which may hold a secret."""
    try:
        parts = urlsplit(url)
        is_http = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_http = False
    if not is_http or re.search(r"[\s\x00-\x1f]", url):
        raise ValueError('url must be an http or https address, such as "http://host:8000/v1"')
    if "@" in parts.netloc or re.search(r"[?#]", url):
        raise ValueError("url takes no password, query or fragment. For a key, set api_key_env")
    if parts.path.rstrip("/").endswith("/completions"):
        raise ValueError('url must end before /chat/completions, as in "http://host:8000/v1"')
