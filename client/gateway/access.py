"""Access control: API keys, and without them, checks of the Origin and Host headers."""

import base64
import hashlib
import hmac
import ipaddress
import re
from collections.abc import Mapping
from contextlib import suppress
from urllib.parse import urlsplit

from batchwell.api.refusals import Refusal
from batchwell.config import environment
from batchwell.errors import ConfigError
from client.gateway.options import Options


class Access:
    def __init__(self, options: Options, address: str) -> None:
        given = environment.variable("API_KEY")
        keys = [key.strip() for key in given.split(",")] if given else []
        if not all(re.fullmatch(r"[!-~]+", key) for key in keys):
            raise ConfigError(
                "BATCHWELL_API_KEY must hold keys of printable ASCII, with commas between them."
            )
        if keys and options.no_key:
            raise ConfigError("--no-key is given, and BATCHWELL_API_KEY is set. Drop one of them.")
        self._is_local = not (keys or options.no_key)
        if self._is_local and not _is_loopback(address):
            raise ConfigError(
                f"Other machines can reach {address}. Set BATCHWELL_API_KEY, or give --no-key."
            )
        self._digests = [_digest(key.encode()) for key in keys]

    @property
    def has_key(self) -> bool:
        return bool(self._digests)

    def require_key(self, authorization: str, from_browser: bool = False) -> None:
        """Browsers resend a Basic password for any site's page, so it must not suffice to act."""
        if not self._digests:
            return
        scheme, _, credentials = authorization.partition(" ")
        offered = credentials.strip().encode() if scheme.lower() == "bearer" else b""
        if from_browser:
            offered = offered or password(authorization)
        # Comparing digests keeps the timing from revealing even a key's length.
        if not sum(hmac.compare_digest(_digest(offered), digest) for digest in self._digests):
            raise Refusal(401, "Send a valid key, in the header `Authorization: Bearer KEY`.")

    def refuse_other_sites(self, headers: Mapping[str, str]) -> None:
        """With no key, any page open in a browser on this machine could otherwise send work.

        With a key, a 401 for another site's request would make the browser forget its password.
        """
        if self._digests and not password(headers.get("authorization", "")):
            return
        host, origin = headers.get("host", ""), headers.get("origin")
        # A proxy may have changed the host, and then only the browser's own word tells.
        is_own = headers.get("sec-fetch-site") == "same-origin" or is_from_our_page(headers)
        if origin is not None and origin.partition("://")[2] != host and not is_own:
            raise Refusal(403, "Pages of other sites may not call this gateway.")
        if self._is_local and host and not _names_loopback(host):
            raise Refusal(
                403,
                "Without a key, this gateway answers only to localhost. Behind a proxy, set "
                "BATCHWELL_API_KEY or give --no-key.",
            )


def is_from_our_page(headers: Mapping[str, str]) -> bool:
    """A browser lets another site's page add a header only after a preflight, which we refuse."""
    site = headers.get("sec-fetch-site", "same-origin")  # Browsers omit it over plain HTTP.
    return "x-batchwell-page" in headers and site == "same-origin"


def password(authorization: str) -> bytes:
    """What a browser's user has typed as the key. Empty for any scheme but Basic."""
    scheme, _, credentials = authorization.partition(" ")
    with suppress(ValueError):
        if scheme.lower() == "basic":
            return base64.b64decode(credentials).partition(b":")[2]
    return b""


def _digest(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def _names_loopback(host: str) -> bool:
    with suppress(ValueError):
        name = urlsplit(f"//{host}").hostname or ""
        return name == "localhost" or _is_loopback(name)
    return False
