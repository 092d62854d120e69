"""Seven recommendation models with seeded weights, for measuring load against a latency target."""
