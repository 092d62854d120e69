"""--update: a row whose inputs are known keeps its output, and is not computed again."""
