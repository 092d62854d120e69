"""Everything that Batchwell reads from environment variables."""

import difflib
import os
from typing import NamedTuple
from urllib.parse import urlsplit

from batchwell.errors import ConfigError

DEFAULT_REDIS_URL = "redis://127.0.0.1:6379/0"

_PREFIX = "BATCHWELL_"
_NAMES = ("CONFIG", "DEVICE", "REDIS_URL")
_SCHEMES = ("redis", "rediss", "redis+socket")


class RedisUrls(NamedTuple):
    broker: str
    results: str


def variable(name: str) -> str | None:
    """The value of BATCHWELL_<name>, if it is set and not empty."""
    _refuse_misspellings()
    return os.environ.get(_PREFIX + name) or None


def _refuse_misspellings() -> None:
    # Only near misses: Kubernetes and Docker add variables named after a service, such as
    # BATCHWELL_REDIS_PORT, which the operator cannot remove.
    for name in os.environ:
        suffix = name.removeprefix(_PREFIX)
        if suffix == name or suffix in _NAMES:
            continue
        if close := difflib.get_close_matches(suffix, _NAMES, n=1, cutoff=0.8):
            raise ConfigError(f"Unknown setting {name}. Did you mean {_PREFIX}{close[0]}?")


def configured_redis_url() -> str | None:
    return variable("REDIS_URL") or os.environ.get("CELERY_BROKER_URL") or None


def redis_urls(url: str | None = None) -> RedisUrls:
    broker = _checked(url or configured_redis_url() or DEFAULT_REDIS_URL)
    # Celery's pair of variables may belong to the application's own Celery app.
    is_our_pair = (os.environ.get("CELERY_BROKER_URL") or broker) == broker
    results = os.environ.get("CELERY_RESULT_BACKEND") if is_our_pair else None
    if results and not results.startswith(_SCHEMES) and (url or variable("REDIS_URL")):
        results = None
    return RedisUrls(broker, _checked(results) if results else broker)


def _checked(url: str) -> str:
    try:
        parts = urlsplit(url)
        is_valid = parts.scheme in _SCHEMES and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid:
        raise ConfigError(
            f"{redacted(url)!r} is not a Redis URL. Set BATCHWELL_REDIS_URL to one such as "
            f"{DEFAULT_REDIS_URL}, with any special characters in its password percent-encoded."
        )
    return url


def redacted(url: str) -> str:
    """The URL without its credentials or options, fit for a log."""
    scheme, separator, rest = url.partition("://") if "://" in url else ("", "", url)
    return scheme + separator + rest.rpartition("@")[2].partition("?")[0]
