"""Front ends: the `batchwell` command and the gateway."""

from batchwell import Client

__all__ = ["Client"]
