"""Front ends: the `batchwell` command, and a cluster on one machine."""

from batchwell import Client

__all__ = ["Client"]
