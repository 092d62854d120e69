"""A call that reports progress, as the transcription of a long recording does."""

import pytest

from batchwell import ResultTimeoutError


def test_it_outlasts_its_timeout_and_stops_when_nobody_waits(site):
    site.write(
        "steady.py",
        """
        import os, time
        from batchwell import Predictor
        from batchwell.system import progress

        class Steady(Predictor):
            def predict(self, batch):
                for _ in range(max(batch)):
                    time.sleep(0.1)
                    progress.report()
                return [os.getpid()] * len(batch)
        """,
    )
    site.configure('[models.steady]\npredictor = "steady:Steady"\ntimeout_s = 2')
    site.worker()
    before = site.client.infer([35])
    with pytest.raises(ResultTimeoutError):
        site.client.infer([10**6], timeout=0.5)
    assert site.client.infer([1]) == before
