"""Checks every answer while the cluster is being broken."""
