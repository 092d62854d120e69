"""The settings of a chat model on a server, and the ways to name a GGUF file."""

import pytest

from batchwell import ConfigError, ModelLoadError
from batchwell.config import settings
from batchwell.weights import sources

URL = {"source": "its-name", "url": "http://127.0.0.1:8001/v1"}
VLLM = {"source": "me/model", "engine": "vllm"}
GGUF = {"source": "model.gguf"}


def model(table):
    return settings.convert(table, settings.ModelSettings, "it")


@pytest.mark.parametrize(
    ("table", "engine", "files"),
    [
        (URL | {"precision": "auto", "replicas": 2}, None, []),
        (URL | GGUF, None, []),
        (VLLM | {"precision": "bf16", "replicas": 1}, "vllm", ["me/model"]),
        (GGUF | {"engine_args": ["-c", "99"]}, "llama.cpp", ["model.gguf"]),
        ({"source": "me/repo/q4.gguf@v1"}, "llama.cpp", ["me/repo/q4.gguf@v1"]),
    ],
)
def test_a_server_or_a_gguf_file_means_chat(table, engine, files):
    found = model(table)
    assert (found.kind, found.engine, found.sources) == ("chat", engine, files)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (URL | VLLM, "engine does not go with url"),
        (URL | {"precision": "fp32"}, "precision does not go with url"),
        (URL | {"trust_remote_code": True}, "trust_remote_code does not go with url"),
        (URL | {"engine_args": ["-c"]}, "engine_args does nothing without engine"),
        (URL | {"kind": "embed"}, "url does not go with kind 'embed'"),
        (URL | {"api_key_env": "gsk_secret"}, "name of an environment variable"),
        ({"url": URL["url"]}, "the name of the model on that server"),
        (URL | {"url": ""}, "http or https"),
        (URL | {"url": "localhost:8000/v1"}, "http or https"),
        (URL | {"url": "http://localhost:secret/v1"}, "http or https"),
        (URL | {"url": "http://me:secret@localhost/v1"}, "no password"),
        (URL | {"url": "http://localhost/v1?key=secret"}, "no password, query"),
        (URL | {"url": "http://localhost/v1/chat/completions"}, "must end before"),
        (VLLM | {"api_key_env": "KEY"}, "api_key_env does nothing without url"),
        (VLLM | {"replicas": 2}, "replicas does not go with engine"),
        (VLLM | {"max_batch_tokens": 99}, "max_batch_tokens does not go with engine"),
        (VLLM | {"precision": "int8"}, "int8 is only for"),
        (VLLM | {"predictor": "my:Own"}, "engine does not go with a predictor"),
        (GGUF | {"precision": "fp16"}, "precision does not go with llama.cpp"),
        (VLLM | GGUF, "runs in llama.cpp"),
        (GGUF | {"kind": "generate"}, 'runs as kind "chat"'),
    ],
)
def test_what_would_be_ignored_is_refused(table, message):
    with pytest.raises(ConfigError, match=message) as caught:
        model(table)
    assert "secret" not in str(caught.value)


def test_a_link_to_a_gguf_file_keeps_its_format(tmp_path):
    (tmp_path / "blob").touch()
    (tmp_path / "q4.gguf").symlink_to("blob")
    assert settings.load(None).only(str(tmp_path / "q4.gguf")).models["q4.gguf"].engine


def test_every_shard_of_a_gguf_file_is_in_its_revision(tmp_path):
    for name in ("m-00001-of-00002", "m-00002-of-00002", "other"):
        (tmp_path / f"{name}.gguf").write_text(name)
    before = sources.load("m-00001-of-00002.gguf", tmp_path).revision
    (tmp_path / "other.gguf").write_text("new")
    assert sources.load("m-00001-of-00002.gguf", tmp_path).revision == before
    (tmp_path / "m-00002-of-00002.gguf").write_text("new")
    assert sources.load("m-00001-of-00002.gguf", tmp_path).revision != before
    with pytest.raises(ModelLoadError, match=r"There is no file .* is not a hub id"):
        sources.load("models/absent.gguf", tmp_path)
