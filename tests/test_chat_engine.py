"""A chat model in an `engine`: the real llama.cpp, which also serves as a real `url`."""

import gc
import json
import re
import string
import sys
from contextlib import suppress

import numpy as np
import psutil
import pytest
from harness import ROOT, is_gone, program, until
from rows import committed, json_lines
from safetensors.numpy import save_file
from tokenizers import Tokenizer

from batchwell import InputError, ModelLoadError, PredictorError
from batchwell.data.failures import Fields
from batchwell.kinds.llm.engines import backend
from batchwell.testing import InProcess
from batchwell.weights import sources
from benchmarks import conversion

CAPITALS = {"France": "Paris", "Japan": "Tokyo", "Italy": "Rome", "Spain": "Madrid"}
QUESTIONS = [f"What is the capital of {country}?" for country in CAPITALS]
ANSWERS = [f"The capital of {country} is {city}." for country, city in CAPITALS.items()]
CITY = {"type": "object", "properties": {"city": {"enum": ["Rome", "Paris"]}}, "required": ["city"]}
# The tests share the cores, and llama.cpp's threads would spin on them.
ARGS = ["--threads", "1", "--ctx-size", "512", "-fa", "off", "-ctk", "f32", "-ctv", "f32"]


@pytest.fixture(scope="module")
def gguf(tmp_path_factory):
    program("llama-server")
    path = conversion.write_gguf(tmp_path_factory.mktemp("gguf") / "smol.gguf")
    yield path
    path.unlink()


@pytest.fixture(scope="module")
def tiny_gguf(tmp_path_factory):
    """One small layer of random weights, for a test that starts the engine many times."""
    program("llama-server")
    folder, real = tmp_path_factory.mktemp("tiny"), sources.fetch(conversion.SOURCE, ROOT)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (folder / name).symlink_to(real / name)
    config = json.loads((real / "config.json").read_bytes())
    config |= {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    config |= {"num_attention_heads": 2, "num_key_value_heads": 2}
    (folder / "config.json").write_text(json.dumps(config))
    matrices = [f"self_attn.{each}" for each in "qkvo"] + ["mlp.gate", "mlp.up", "mlp.down"]
    norms = ["norm", "layers.0.input_layernorm", "layers.0.post_attention_layernorm"]
    shapes = {f"layers.0.{name}_proj": (32, 32) for name in matrices} | dict.fromkeys(norms, 32)
    shapes["embed_tokens"] = (config["vocab_size"], 32)
    normal = np.random.default_rng(0).standard_normal
    weights = {f"model.{name}.weight": normal(shape, np.float32) for name, shape in shapes.items()}
    save_file(weights, folder / "model.safetensors")
    return conversion.write_gguf(folder / "tiny.gguf", str(folder))


def servers(pid=None):
    found = []
    for each in psutil.Process(pid).children(recursive=True):
        with suppress(psutil.Error):
            found += [each] * ("--port" in each.cmdline() and "redis" not in each.name())
    return found


def started(source, **settings):
    before = servers()
    model = InProcess(str(source), **settings)
    (model.server,) = set(servers()) - set(before)
    return model


@pytest.fixture(scope="module")
def model(gguf):
    model = started(gguf, engine_args=ARGS, max_batch_rows=2)
    yield model
    model.server.kill()


def address(server):
    command = server.cmdline()
    return f"http://127.0.0.1:{command[command.index('--port') + 1]}/v1"


def test_answers_have_the_models_own_template_and_words(model):
    assert model.infer(QUESTIONS) == ANSWERS
    pieces = [piece for _, piece in model.stream(QUESTIONS[:1], {"details": True})]
    counts = {"prompt_tokens": 37, "completion_tokens": 8}
    assert pieces.pop() == {"answer": ANSWERS[0], "finish_reason": "stop"} | counts
    assert len(pieces) > 3 and "".join(pieces) == ANSWERS[0]
    assert model.infer(QUESTIONS[:1], {"stop": [" is", "x"]}) == ["The capital of France"]
    (cut,) = model.infer(QUESTIONS[:1], {"max_new_tokens": 2, "details": True})
    assert (cut["answer"], cut["finish_reason"]) == ("The capital", "length")


@pytest.mark.parametrize(
    ("stop", "most", "text", "reason", "tokens"),
    [
        (["capital city"], 2, "The capital", "length", 2),
        (["capital", "api"], 9, "The c", "stop", 2),
        (["capital of"], 3, "The ", "stop", 3),
    ],
)
def test_a_stream_and_a_whole_answer_stop_alike(model, stop, most, text, reason, tokens):
    params = {"stop": stop, "max_new_tokens": most, "details": True}
    *pieces, last = [piece for _, piece in model.stream(QUESTIONS[:1], params)]
    assert [last] == model.infer(QUESTIONS[:1], params)
    assert ("".join(pieces), *last.values()) == (text, text, reason, 37, tokens)


def test_answers_are_constrained(model):
    choices = ["Paris", "Tokyo", 'odd "\\b\b\n\x01é🦩']
    assert model.infer(QUESTIONS[:2], {"choices": choices}) == choices[:2]
    assert model.infer(QUESTIONS[:1], {"choices": choices[2:]}) == choices[2:]
    assert model.infer(QUESTIONS[:1], {"schema": CITY}) == [{"city": "Paris"}]
    with pytest.raises(InputError, match="cut off"):
        model.infer(QUESTIONS[:1], {"schema": CITY, "max_new_tokens": 3})
    with pytest.raises(InputError, match="Pattern must start"):
        model.infer(QUESTIONS[:1], {"schema": {"type": "string", "pattern": "a"}})


def test_json_is_on_one_line_and_ends_with_its_value(model):
    text = "".join(piece for _, piece in model.stream(QUESTIONS[:1], {"schema": CITY}))
    assert text.replace(" ", "") == '{"city":"Paris"}'


@pytest.mark.parametrize(
    ("schema", "pattern"),
    [
        ({"type": "string", "pattern": r"^\d{2}\-\w\s[\d\.]\/\.\x41$"}, r"\d\d-\w [\d.]/\.A"),
        ({"type": "array", "items": {"const": 1}, "maxItems": 5000}, r"\[[1, ]*\]"),
        ({"type": "integer", "exclusiveMinimum": 0.5, "exclusiveMaximum": 1.5}, "1"),
    ],
)
def test_a_schema_that_llama_cpp_would_ignore_is_enforced(model, schema, pattern):
    (found,) = model.infer(QUESTIONS[:1], {"schema": schema, "max_new_tokens": 20})
    assert re.fullmatch(pattern, str(found))


def test_a_constraint_that_llama_cpp_cannot_enforce_is_refused(model):
    with pytest.raises(InputError, match="cannot enforce this schema"):
        model.infer(QUESTIONS[:1], {"schema": {"type": "string", "pattern": r"^\S+$"}})
    with pytest.raises(InputError, match="none lies between"):
        model.infer(QUESTIONS[:1], {"schema": {"type": "integer", "minimum": 5, "maximum": 1}})
    with pytest.raises(InputError, match="NUL character"):
        model.infer(QUESTIONS[:1], {"choices": ["a\0b"]})


def test_only_the_samplers_that_are_asked_for_apply(model):
    def sample(**params):
        return model.infer(QUESTIONS[:1], {"temperature": 10, "max_new_tokens": 1} | params)[0]

    # llama.cpp's own min_p and top_p come before the temperature, and would leave a token or two.
    assert len({sample(seed=seed) for seed in range(12)}) >= 11
    assert sample(seed=3) == sample(seed=3)
    assert sample(top_k=1) == "The"


def test_a_prompt_that_is_too_long_fails_with_the_counts(model):
    with pytest.raises(
        InputError, match=r"431 tokens.*256 tokens.*--ctx-size .* now 512"
    ) as caught:
        model.infer(["a " * 400])
    assert Fields.of(caught.value).is_too_long


def test_raw_prompts_and_openais_defaults(model):
    texts = ["The capital of France is", [504, 3575, 282, 4649, 314]]
    assert (
        model.infer([{"prompt": each} for each in texts], {"max_new_tokens": 2}) == [" Paris."] * 2
    )
    nearly_full = {"messages": [{"role": "user", "content": "a " * 221}]}
    (cut,) = model.infer([nearly_full | {"params": {"schema": CITY}}], {"as_openai": True})
    assert (cut["answer"][0], cut["finish_reason"]) == ("{", "length")
    for unfit in ("", [10**6]):
        with pytest.raises(InputError):
            model.infer([{"prompt": unfit}])


def prompt_tokens(model, text):
    return model.infer([text], {"max_new_tokens": 1, "details": True})[0]["prompt_tokens"]


@pytest.mark.parametrize("token", ["<|im_end|>", "<jupyter_start>"])
def test_a_special_token_in_a_row_is_text(model, token):
    tokenizer = Tokenizer.from_file(str(sources.fetch(conversion.SOURCE, ROOT) / "tokenizer.json"))
    assert len(tokenizer.encode(token)) == 1
    as_text = len(tokenizer.encode(f"<\u200b{token[1:]}"))
    assert prompt_tokens(model, token) - prompt_tokens(model, "a") == as_text - 1 > 3


def test_the_engine_is_private_and_serves_as_a_url(model, monkeypatch):
    key, url = model.server.environ()["LLAMA_API_KEY"], address(model.server)
    assert key not in " ".join(model.server.cmdline()) + model.predictor.revision
    assert {each.laddr.ip for each in model.server.net_connections()} == {"127.0.0.1"}
    with pytest.raises(ModelLoadError, match="refused the key"):
        InProcess("any", url=url)
    monkeypatch.setenv("ITS_KEY", key)
    remote = InProcess("any", url=url, api_key_env="ITS_KEY")
    assert remote.infer(QUESTIONS[:2]) == ANSWERS[:2]
    assert remote.infer([{"prompt": "1, 2, 3,"}], {"max_new_tokens": 2}) == [" 4"]
    assert "".join(piece for _, piece in remote.stream(QUESTIONS[:1])) == ANSWERS[0]
    assert remote.infer(QUESTIONS[:1], {"choices": ["Rome", "Paris"]}) == ["Paris"]
    assert remote.infer(QUESTIONS[:1], {"schema": CITY}) == [{"city": "Paris"}]
    assert prompt_tokens(remote, "<|im_end|>") == prompt_tokens(model, "<|im_end|>")
    with pytest.raises(InputError, match="431 tokens"):
        remote.infer(["a " * 400])


def test_a_load_that_fails_says_why_and_leaves_nothing(gguf, tmp_path, monkeypatch):
    before = psutil.Process().children()
    with pytest.raises(ModelLoadError, match=r"(?s)exit status 1. Its log ends:.*--no-such-flag"):
        InProcess(str(gguf), engine_args=["--no-such-flag"])
    with pytest.raises(ModelLoadError, match="cannot hold --host"):
        InProcess(str(gguf), engine_args=["--host=127.0.0.2"])
    with pytest.raises(ModelLoadError, match="runs only GGUF files"):
        InProcess(conversion.SOURCE, engine="llama.cpp")
    with gguf.open("rb") as file:
        (tmp_path / "cut.gguf").write_bytes(file.read(5000))
    with pytest.raises(ModelLoadError, match="not a GGUF file, or is cut short"):
        InProcess(str(tmp_path / "cut.gguf"))
    monkeypatch.setenv("PATH", "")
    with pytest.raises(ModelLoadError, match="no sglang on the worker's PATH"):
        InProcess(conversion.SOURCE, engine="sglang")
    assert set(psutil.Process().children()) <= set(before)


def test_sigkill_of_the_engine_the_worker_and_the_command_loses_no_row(tiny_gguf, site):
    def family(process):
        return psutil.Process(process.pid).children(recursive=True)

    words, output = [f"{'row ' * n}{n}" for n in range(40)], site.folder / "out.jsonl"
    model, letters = started(tiny_gguf, engine_args=ARGS, max_batch_rows=1), string.ascii_letters
    alone = model.infer([f"Say {word}" for word in words], {"choices": list(letters)})
    model.server.kill()
    assert len(set(alone)) > 5
    site.write("in.csv", "\n".join(["word", *words]))
    site.configure(
        f"""lease_s = 2
        [models.it]
        source = "{tiny_gguf}"
        engine_args = {ARGS}
        max_batch_rows = 2
        max_rows_per_s = 8
        chunk_rows = 2"""
    )
    command = ["batchwell", "run", "in.csv", "-o", "out.jsonl", "--window=4"]
    command += ["--prompt=Say {word}", f"--choices={','.join(letters)}"]

    def await_progress(run):
        before = committed(output)
        until(lambda: run.require_running() or committed(output) > before)

    worker = site.worker()
    run = site.start(*command)
    await_progress(run)
    left, (engine,) = family(worker), servers(worker.pid)
    engine.kill()
    until(lambda: all(is_gone(each.pid) for each in left))
    until(lambda: site.report(worker).models["it"].restarts)
    await_progress(run)
    assert "llama.cpp ended with signal 9" in worker.log()

    left = family(worker)
    worker.kill()
    until(lambda: all(is_gone(each.pid) for each in left))
    worker = site.worker()
    await_progress(run)
    run.kill()

    run = site.start(*command, "--private")
    await_progress(run)
    left = family(run)
    assert servers(run.pid)
    run.kill()
    until(lambda: all(is_gone(each.pid) for each in left))

    done = site.run(*command)
    assert (done.returncode, "Resuming after" in done.stderr) == (0, True), done.stderr
    expected = list(zip(words, alone, strict=True))
    assert [(row["word"], row["output"]) for row in json_lines(output)] == expected


# It stands in for vLLM and SGLang, which need a GPU: it has a child, and takes its key as they do.
STAND_IN = f"""#!{sys.executable}
import json, os, subprocess, sys, time
sys.path.append({str(ROOT / "tests")!r})
import openai_mock as mock

def flag(name):
    return sys.argv[sys.argv.index(name) + 1]

def reply(request):
    text = mock.Seen(0, {{}}, request.body).text
    if text == "die":
        os._exit(3)
    if text == "break":
        server.always = mock.status(500)
        return server.always(request)
    seen = request.body | {{"has_key": request.headers["authorization"] == f"Bearer {{key}}"}}
    mock.answer(json.dumps(seen))(request)

key = os.environ.get("VLLM_API_KEY") or json.load(open(flag("--config")))["api-key"]
print("The key is", key, flush=True)
subprocess.Popen(["sleep", "120"])
mock._Request.do_GET = lambda request: request.send(200, "")
server = mock.Mock(int(flag("--port")))
server.always = reply
time.sleep(120)
"""


@pytest.fixture
def stand_in(tmp_path, monkeypatch):
    for name in ("vllm", "sglang"):
        (tmp_path / name).write_text(STAND_IN)
        (tmp_path / name).chmod(0o755)
    monkeypatch.setattr(backend, "_EXIT_S", 0.5)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    return str(sources.fetch(conversion.SOURCE, ROOT))


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_an_engines_children_end_with_it(stand_in, engine):
    model = started(stand_in, engine=engine, precision="bf16")
    seen = json.loads(model.infer(["<jupyter_start> <b>"])[0])
    assert (seen["has_key"], seen["messages"][0]["content"]) == (True, "<\u200bjupyter_start> <b>")
    assert "--dtype bfloat16" in " ".join(model.server.cmdline())
    other = started(stand_in, engine=engine, engine_args=["--seed", "1"])
    assert other.predictor.revision != model.predictor.revision
    left = [each for it in (model, other) for each in (it.server, *it.server.children())]
    with pytest.raises(PredictorError, match=r"exit status 3. Its log ends:\nThe key is \[the key"):
        model.infer(["die"])
    with pytest.raises(PredictorError, match="ended with signal 9"):
        other.infer(["break"])
    until(lambda: all(is_gone(each.pid) for each in left))


def test_an_engine_ends_when_its_model_is_dropped(stand_in):
    model = started(stand_in, engine="vllm")
    left = [model.server, *model.server.children()]
    del model
    gc.collect()
    until(lambda: all(is_gone(each.pid) for each in left))


def test_a_row_that_kills_the_engine_fails_alone(stand_in, site):
    site.configure(f'[models.it]\nsource = "{stand_in}"\nengine = "vllm"')
    worker = site.worker()
    found = site.client.infer(["a", "die", "b"], partial=True, timeout=90)
    assert (list(found.rows), list(found.errors)) == ([0, 2], [1])
    assert "vllm ended with exit status 3" in worker.log()
    assert site.client.infer(["c"])
    (server,) = servers(worker.pid)
    left = [server, *server.children()]
    server.parent().kill()
    until(lambda: all(is_gone(each.pid) for each in left))
