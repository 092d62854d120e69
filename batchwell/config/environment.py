"""Batchwell's own environment variables."""

import difflib
import os
from pathlib import Path

from batchwell.errors import ConfigError

_PREFIX = "BATCHWELL_"
_NAMES = ("API_KEY", "CACHE", "CONFIG", "DEVICE", "MODEL_KEY", "MODEL_KEY_FILE", "REDIS_URL")

ONLY_MODEL = "_BATCHWELL_ONLY_MODEL"
ONLY_KIND = "_BATCHWELL_ONLY_KIND"
"""How a private cluster tells its workers what to load. They are not for users."""

IMPORT_PATH = "_BATCHWELL_IMPORT_PATH"
"""Where the program that started a private cluster finds modules, and so may its predictor."""

PRIVATE = "_BATCHWELL_PRIVATE"
"""Set for the workers of a private cluster, which ends if one of them does."""

PROFILES = "_BATCHWELL_PROFILES"
"""How `batchwell simulate` tells its workers to be simulated: the profiles, in JSON."""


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


def cache() -> Path:
    """The folder for files that may be deleted at any time, such as measured speeds."""
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "batchwell")
    return Path(os.path.expanduser(variable("CACHE") or usual))  # noqa: PTH111  There may be no home.


def data() -> Path:
    """The folder for what must outlast a restart, unless the user names another."""
    return Path(os.environ.get("XDG_DATA_HOME") or "~/.local/share", "batchwell")
