"""Fetching a model, from a small hub of the test's own."""

import hashlib
import io
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest
import sentencepiece
import torch
import transformers
from huggingface_hub import constants
from loaded import Loaded

from batchwell import ModelLoadError
from batchwell.weights import sources


class Hub(ThreadingHTTPServer):
    """It has one repository, me/model."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Answer)
        self.commits, self.refs = {}, {}

    def push(self, files, ref="main"):
        commit = self.refs[ref] = hashlib.sha1(repr(files).encode()).hexdigest()
        self.commits[commit] = files
        return commit


class Answer(BaseHTTPRequestHandler):
    def do_GET(self):
        route = r"(?:/api/models)?/me/model/(revision|tree|resolve)/([^/]+)/?(.*)"
        kind, ref, name = map(unquote, re.fullmatch(route, urlsplit(self.path).path).groups())
        commit = self.server.refs.get(ref, ref)
        if (files := self.server.commits.get(commit)) is None:
            return self.reply(404, b"", {"x-error-code": "RevisionNotFound"})
        tree = [
            {"type": "file", "path": path, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
            for path, data in files.items()
        ]
        described = tree if kind == "tree" else {"id": "me/model", "sha": commit}
        body = files[name] if name else json.dumps(described).encode()
        headers = {"x-repo-commit": commit, "etag": hashlib.sha1(body).hexdigest()}
        return self.reply(200, body, headers)

    do_HEAD = do_GET

    def reply(self, status, body, headers):
        self.send_response(status)
        for header in (headers | {"content-length": len(body)}).items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body * (self.command == "GET"))


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with Hub() as hub:
        url = f"http://127.0.0.1:{hub.server_port}"
        files = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", files)
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        threading.Thread(target=hub.serve_forever, args=[0.01]).start()
        yield hub
        hub.shutdown()


def test_a_source_may_pin_a_commit_a_tag_or_a_branch(hub, tmp_path, monkeypatch):
    refs = ["v1.0", "refs/pr/3", "main"]
    commits = [hub.push({"vocab.txt": ref.encode()}, ref) for ref in refs]
    pins = {f"@{commits[0]}": 0, "@v1.0": 0, "@refs/pr/3": 1, "": 2}
    for is_offline in (False, True):
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", is_offline)
        for pin, place in pins.items():
            path, revision = sources.load(f"me/model{pin}", tmp_path)
            assert ((path / "vocab.txt").read_text(), revision) == (refs[place], commits[place])


@pytest.mark.parametrize(
    ("pin", "cause"),
    [("v2", "@v2' .* 404"), ("", "not a hub id"), ("a/../../b", "not a hub id")],
)
def test_a_wrong_revision_is_never_taken_for_the_latest(hub, tmp_path, pin, cause):
    hub.push({"config.json": b"{}"})
    sources.fetch("me/model", tmp_path)
    with pytest.raises(ModelLoadError, match=cause):
        sources.fetch(f"me/model@{pin}", tmp_path)


@pytest.mark.parametrize(
    ("wanted", "unwanted"),
    [
        ("model.safetensors 2_Dense/pytorch_model.bin", "pytorch_model.bin training_args.bin"),
        ("pytorch_model.bin 2_[a]/model.safetensors", "2_[a]/pytorch_model.bin"),
        ("model-00001-of-00001.safetensors", "pytorch_model-00001-of-00001.bin"),
        ("model.fp16.safetensors adapter_model.safetensors pytorch_model.bin", "tf_model.h5"),
        ("unet/diffusion_pytorch_model.safetensors", "unet/diffusion_pytorch_model.bin"),
        ("chat_template.jinja additional_chat_templates/tools.jinja", "README.md own.py"),
        ("bpe.codes prophetnet.tokenizer qwen.tiktoken source.spm", "onnx/config.json"),
    ],
)
def test_each_module_gets_its_weights_once_and_a_tokenizer_its_files(
    hub, tmp_path, wanted, unwanted
):
    hub.push({name: name.encode() for name in f"{wanted} {unwanted}".split()})
    folder = sources.fetch("me/model", tmp_path)
    assert {str(file.relative_to(folder)) for file in sources.files(folder)} == set(wanted.split())


def test_a_cache_that_lacks_the_template_loads_offline_with_a_warning(
    hub, tmp_path, monkeypatch, caplog
):
    hub.push({"config.json": b"{}", "chat_template.jinja": b"a"})
    ((folder := sources.fetch("me/model", tmp_path)) / "chat_template.jinja").unlink()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert sources.fetch("me/model", tmp_path) == folder
    assert "lacks the chat template" in caplog.text


@pytest.mark.filterwarnings("ignore:Recommended")
@pytest.mark.parametrize("kind", ["marian", "m2m_100"])
def test_a_translator_whose_tokenizer_is_sentencepiece(hub, tmp_path, kind):
    texts = ["the ferry leaves at dawn", "nobody came to open the door"]
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(texts),
        model_writer=(spm := io.BytesIO()),
        vocab_size=24,
        minloglevel=2,
    )
    pieces = sentencepiece.SentencePieceProcessor(model_proto=spm.getvalue())
    words = ["<s>", "<pad>", "</s>", "<unk>", *pieces.id_to_piece(list(range(3, 24)))]
    spm_file, vocab, folder = (str(tmp_path / name) for name in ("spm", "vocab", "saved"))
    (tmp_path / "spm").write_bytes(spm.getvalue())
    (tmp_path / "vocab").write_text(json.dumps({word: id for id, word in enumerate(words)}))
    tokenizer = (
        transformers.MarianTokenizer(spm_file, spm_file, vocab)
        if kind == "marian"
        else transformers.M2M100Tokenizer(vocab, spm_file)
    )
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 16}
    sizes = {f"{half}_{name}": sizes[name] for half in ("encoder", "decoder") for name in sizes}
    ids = {"pad_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
    config = transformers.AutoConfig.for_model(
        kind,
        vocab_size=len(words) + 108 * (kind != "marian"),
        d_model=16,
        init_std=1.0,
        **sizes,
        **ids,
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForSeq2SeqLM.from_config(config).eval()
    model.generation_config.suppress_tokens = [*range(4), *range(len(words), config.vocab_size)]
    model.generation_config.forced_eos_token_id = None
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    hub.push({file.name: file.read_bytes() for file in (tmp_path / "saved").iterdir()})
    made = model.generate(**tokenizer(texts, return_tensors="pt", padding=True), max_new_tokens=5)
    expected = tokenizer.batch_decode(made, skip_special_tokens=True)
    ours = Loaded("generate", "me/model", precision="fp32")
    assert ours(texts, max_new_tokens=5) == expected and any(expected)


def test_a_gguf_file_comes_alone_with_its_shards(hub, tmp_path):
    names = ["big/q8-00001-of-00002.gguf", "big/q8-00002-of-00002.gguf", "q4.gguf"]
    commit = hub.push({name: name.encode() for name in names}, "v1")
    found = sources.load(f"me/model/{names[0]}@v1", tmp_path)
    assert found.revision == f"{commit}/{names[0]}"
    assert sorted(found.path.parents[1].rglob("*.gguf")) == sources.files(found.path)
    assert len(sources.files(found.path)) == 2
    with pytest.raises(ModelLoadError, match=r"me/model has no file q5\.gguf"):
        sources.load("me/model/q5.gguf@v1", tmp_path)
