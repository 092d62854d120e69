"""The systems that Batchwell is timed against, each with its defaults and at its best.

`lineup` is the way in. `programs` runs in the peers' own environment, where Batchwell is not
installed, and shares only `recipe` and `pieces` with the rest.
"""
