"""How much load a cluster holds within a latency target: `load`, `tune`, `profile`, `simulate`."""
