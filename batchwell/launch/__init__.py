"""Starts a cluster on this machine: Redis, and a worker for each device."""
