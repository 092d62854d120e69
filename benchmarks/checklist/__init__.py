"""What to check first on a GPU, in under eight minutes. On a CPU it is a small rehearsal."""
