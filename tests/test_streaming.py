"""`Client.stream` and `Job.chunks`."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from itertools import islice

import psutil
import pytest
from harness import PROBE, new_site, until

from batchwell import CancelledError, InputError, LostError, PredictorError, ResultTimeoutError

COUNTS = '[models.counts]\npredictor = "predictors:Counts"\nchunk_rows = 2\n'


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with new_site(tmp_path_factory.mktemp("streams")) as site:
        site.configure(f"{COUNTS}timeout_s = 3\n{PROBE}")
        site.worker()
        yield site


@pytest.fixture
def stream(cluster):
    yield lambda batch, **params: cluster.client.stream(batch, "counts", params, timeout=60)
    until(lambda: not cluster.keys("batchwell:stream:", "batchwell:record:"))


def test_each_row_gets_its_pieces_in_order(cluster, stream):
    pieces = list(stream([3, 0, 500]))
    assert pieces == [(0, 0), (0, 1), (0, 2), *((2, n) for n in range(500))]
    assert list(stream([])) == [] and not cluster.keys()


def test_an_error_comes_once_after_the_pieces_before_it(stream):
    pieces = stream([-2])
    assert list(islice(pieces, 2)) == [(0, 0), (0, 1)]
    with pytest.raises(PredictorError, match="a negative row"):
        next(pieces)
    assert list(pieces) == []
    with pytest.raises(InputError, match="Did you mean 'pause'"):
        next(stream([1], pase=1))


def test_an_endless_stream_lets_others_by_and_stops_when_it_is_closed(cluster, stream, tmp_path):
    with closing(stream([10**9], pause=0.02, log=str(tmp_path / "log"))) as pieces:
        assert next(pieces) == (0, 0)
        assert cluster.client.infer([7], "counts", timeout=60) == [7]
        assert list(stream([2])) == [(0, 0), (0, 1)]
        assert next(pieces) == (0, 1) and not (tmp_path / "log.closed").exists()
    until((tmp_path / "log.closed").exists)


def test_open_streams_leave_room_for_requests(site):
    site.configure(COUNTS + PROBE)
    site.worker()
    streams = [site.client.stream([10**9], "counts", timeout=60) for _ in range(130)]
    with ExitStack() as stack, ThreadPoolExecutor(len(streams)) as readers:
        for pieces in streams:
            stack.callback(pieces.close)
        assert list(readers.map(next, streams)) == [(0, 0)] * len(streams)
        assert site.client.infer([1], "probe", timeout=60)


def test_a_reader_that_stalls_holds_the_model_back_and_is_dropped(cluster, stream, tmp_path):
    pieces = stream([10**9], size=2**20, log=str(tmp_path / "log"))
    next(pieces)
    until((tmp_path / "log.closed").exists)
    assert int((tmp_path / "log").read_text()) < 50
    with pytest.raises(CancelledError, match="read nothing"):
        list(pieces)
    assert cluster.reports()[0].models["counts"].restarts == 0


def test_a_jobs_chunks_come_in_order_before_it_ends(cluster):
    client, rows = cluster.client, [*range(16), "hold"]
    job = client.submit(rows, "probe", {"sleep": 0.1}, partial=True)
    assert [(first, len(part.rows)) for first, part in job.chunks(60)] == [(0, 8), (8, 8), (16, 1)]
    job.forget()
    long = client.submit(list(range(2000)), "probe", {"sleep": 0.1})
    first_row, outputs = next(long.chunks(60))
    assert (first_row, outputs[7]["row"], long.progress().state) == (0, 7, "pending")
    long.forget()
    for batch in (rows, rows[:2]):
        found = [(index, output["row"]) for index, output in client.stream(batch, "probe")]
        assert found == list(enumerate(batch))
    with pytest.raises(PredictorError, match="row 16"):
        list(client.stream([*range(16), "raise"], "probe"))


def test_no_piece_is_shown_twice_whatever_dies(site):
    with pytest.raises(ResultTimeoutError, match="No worker"):
        next(site.client.stream([1], "counts", timeout=0.1))
    site.configure(f"lease_s = 2\n{COUNTS}")
    first = site.worker("gpu0")

    def predictor():
        return psutil.Process(first.pid).children()[0]

    salted = site.client.stream([1000], "counts", {"pause": 0.01, "salted": True}, queue="gpu0")
    next(salted)
    predictor().kill()
    with pytest.raises(LostError, match="other pieces"):
        list(salted)
    pieces = site.client.stream([150], "counts", {"pause": 0.01}, queue="gpu0", timeout=60)
    seen = list(islice(pieces, 10))
    predictor().kill()
    seen += islice(pieces, 40)
    first.kill()
    site.worker("gpu0")
    assert [*seen, *pieces] == [(0, n) for n in range(150)]


@pytest.mark.parametrize("has_ended", [True, False])
def test_chunks_do_not_end_in_silence_if_the_record_is_evicted(cluster, has_ended):
    job = cluster.client.submit(list(range(80 if has_ended else 800)), "probe", {"sleep": 0.02})
    chunks = job.chunks(60)
    next(chunks)
    if has_ended:
        job.get(60)
    cluster.redis.delete(f"batchwell:record:{job.id}")
    with pytest.raises(LostError, match="gone from Redis"):
        list(chunks)
    job.forget()


def test_a_bad_row_is_counted_from_the_start_of_the_stream(stream):
    with pytest.raises(InputError, match="on row 3: ") as raised:
        list(stream([1, 1, 1, {1}]))
    assert raised.value.row == 3


def test_making_the_first_pieces_again_does_not_count_as_silence(site):
    site.configure(COUNTS)
    worker, http = site.worker(), site.gateway("--timeout=5")
    params = {"pause": 0.1}
    pieces = site.client.stream([50], "counts", params, timeout=5)
    with ThreadPoolExecutor() as pool:
        over_http = pool.submit(http.infer, [50], "counts", "/v1/stream", params=params)
        until(lambda: site.keys("batchwell:stream:"))
        seen = list(islice(pieces, 40))  # The two take turns, so that is about 8 s of replay.
        psutil.Process(worker.pid).children()[0].kill()
        assert [*seen, *pieces] == [(0, n) for n in range(50)]
        events = over_http.result().text
    assert (events.count("event: piece"), events.count("event: done")) == (50, 1)


def test_a_stream_whose_worker_has_stopped_does_not_blame_the_load(site):
    site.configure(COUNTS)
    worker = site.worker()
    pieces = site.client.stream([10**9], "counts", {"pause": 0.05}, timeout=2)
    next(pieces)
    worker.kill()
    with pytest.raises(ResultTimeoutError, match=r"has stopped|No live worker"):
        list(pieces)


SIDE_BY_SIDE = """
    import pathlib, time
    from batchwell import Predictor

    class Rows(Predictor):
        def predict(self, batch, again):
            return batch

        def stream(self, batch, again):
            if (died := pathlib.Path("died")).exists():
                yield from map(tuple, again)
                died.unlink()
                return
            yield from [(0, "a"), (1, "x"), (0, "b")]
            died.touch()
            time.sleep(600)
"""


def test_a_stream_that_runs_again_is_compared_row_by_row(site):
    def interrupted(*again):
        pieces = site.client.stream([0, 1], params={"again": again}, timeout=60)
        assert list(islice(pieces, 3)) == [(0, "a"), (1, "x"), (0, "b")]
        until((site.folder / "died").exists)
        psutil.Process(worker.pid).children()[0].kill()
        return list(pieces)

    site.write("rows_model.py", SIDE_BY_SIDE)
    site.configure('[models.rows]\npredictor = "rows_model:Rows"')
    worker = site.worker()
    rest = interrupted((1, "x"), (1, "y"), (0, "a"), (0, "b"), (0, "c"))
    assert rest == [(1, "y"), (0, "c")]
    for changed in ([(1, "x"), (0, "a")], [(1, "x"), (0, "A"), (0, "b")]):
        with pytest.raises(LostError, match="other pieces"):
            interrupted(*changed)
