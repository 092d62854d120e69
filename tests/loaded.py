"""A model loaded as a predictor process loads it, but in the test's own."""

from unittest import mock

import numpy as np

from batchwell.data import batches
from batchwell.kinds.autotune import speeds
from batchwell.testing import InProcess


def untimed():
    """A kind then takes its first runtime that is right, whatever else the machine is doing."""
    return mock.patch.object(speeds.SpeedCache, "recall", return_value={"256": 1.0})


class Loaded(InProcess):
    def __init__(self, kind, source, **settings):
        source = list(map(str, source)) if isinstance(source, list) else str(source)
        with untimed():
            super().__init__("it", kind=kind, source=source, **settings)
        self.model = self._model

    def __call__(self, batch, **params):
        return self.infer(batch, params)

    def alone(self, batch, **params):
        """Each row in a micro-batch of its own."""
        return batches.join([self(row, **params) for row in batches.split(batch, 1)])


def assert_same_labels(ours, theirs):
    assert [each["label"] for each in ours] == [each["label"] for each in theirs]
    np.testing.assert_allclose(
        *([each["score"] for each in found] for found in (ours, theirs)), atol=1e-4
    )
