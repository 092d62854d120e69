"""Encrypted models."""

import io
import shutil

import psutil
import pytest
from harness import ROOT
from hypothesis import given, settings
from hypothesis import strategies as st

from batchwell import ConfigError, ModelLoadError, WireError
from batchwell.launch import children
from batchwell.weights import sealing

KEY = "a key for tests, and nothing else"
SECRET = "31415926535897932384"


@pytest.fixture(scope="module")
def sealed(tmp_path_factory):
    (path := tmp_path_factory.mktemp("plain") / "weights.bin").write_bytes(bytes(2**21))
    sealing.seal(path, [path], output := io.BytesIO(), KEY.encode())
    yield output.getvalue()
    shutil.rmtree(sealing.links_folder(psutil.Process().pid), ignore_errors=True)


def unseal(data, folder, key=KEY):
    (path := folder / "model.sealed").write_bytes(data)
    return sealing.unseal(path, key.encode())


def test_a_worker_serves_a_sealed_model_and_leaves_no_trace_of_it(site):
    (site.folder / "model").mkdir()
    (scratch := site.folder / "scratch").mkdir()
    site.write("model/weight", SECRET[:18])
    site.write("key", f"{KEY}\n")
    done = site.run(
        "batchwell", "encrypt", "model", "-o", "m.sealed", BATCHWELL_MODEL_KEY_FILE="key"
    )
    assert done.returncode == 0, done.stderr
    shutil.rmtree(site.folder / "model")
    (site.folder / "key").unlink()
    site.configure('[models.m]\npredictor = "predictors:Weighted"\nsource = "m.sealed"')
    wrong = site.start_worker(BATCHWELL_MODEL_KEY=KEY.upper())
    worker = site.worker(
        "gpu1", "--loglevel", "debug", BATCHWELL_MODEL_KEY=KEY, TMPDIR=str(scratch)
    )
    assert wrong.wait(60) == 1 and "The key is wrong" in wrong.log()
    on_disk = [p.read_bytes() for p in site.folder.rglob("*") if p.is_file() and not p.is_symlink()]
    in_redis = [site.redis.dump(key) or b"" for key in site.redis.keys()]  # noqa: SIM118
    assert not any(
        text.encode() in data for text in (KEY, SECRET[:18]) for data in on_disk + in_redis
    )
    assert site.client.infer([0], timeout=60) == [int(SECRET[:18])]
    assert list(scratch.glob("*links*"))
    children.stop([worker])
    assert not list(scratch.glob("*links*"))


@settings(max_examples=12)
@given(st.integers(0, 50) | st.integers(0, 2**21), st.sampled_from(["flip", "cut"]))
def test_any_change_is_noticed(sealed, tmp_path_factory, at, change):
    data = sealed[:at] + (bytes([sealed[at] ^ 1]) + sealed[at + 1 :] if change == "flip" else b"")
    with pytest.raises((ModelLoadError, WireError), match=r"altered|Upgrade"):
        unseal(data, tmp_path_factory.getbasetemp())


def test_whole_segments_cannot_be_moved_dropped_or_added(sealed, tmp_path):
    size = 2**20 + 16
    header, first, second, last = sealed[:42], *(sealed[42 + n * size :][:size] for n in range(3))
    assert unseal(header + first + second + last, tmp_path).read_bytes() == bytes(2**21)
    for parts in (
        [second, first, last],
        [first, second],
        [first, last],
        [first, second, last, b"x"],
    ):
        with pytest.raises(ModelLoadError, match="altered"):
            unseal(header + b"".join(parts), tmp_path)


def test_a_model_sealed_in_version_1_opens(sealed):
    assert (
        sealing.unseal(ROOT / "tests/stored/model-1.sealed", KEY.encode()) / "weight"
    ).read_text() == "7"


@pytest.mark.parametrize(
    "variables", [{}, {"BATCHWELL_MODEL_KEY": "short"}, {"BATCHWELL_MODEL_KEY_FILE": KEY}]
)
def test_a_missing_or_weak_key_is_named_but_not_shown(monkeypatch, variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(ConfigError, match=r"(?i)key") as raised:
        sealing.key()
    assert not any(value in str(raised.value) for value in variables.values())
