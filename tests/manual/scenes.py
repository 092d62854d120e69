"""What a page takes its reader to have, and what it says will come of its blocks.

A scene sets the stage, yields while the page is followed, and then checks the results. A page whose
blocks need nothing, and show all that they promise, has none.
"""

import json
import re
import shutil
from importlib import resources

import joblib
import numpy as np
import pandas as pd
import psutil
import pyarrow.parquet as pq
import tiny
from harness import PROBE, ROOT, until
from rows import json_lines
from sklearn.linear_model import LogisticRegression

from batchwell import JobReport
from batchwell.config import profiles
from batchwell.launch import children
from batchwell.system.ports import free_port
from client import progress

# The service that most pages share has the default model on gpu0, and these on gpu1.
OTHER_MODELS = f"""
default_model = "minilm"
[models.minilm]
source = "sentence-transformers/all-MiniLM-L6-v2"
queues = ["gpu0"]
[models.ranker]
source = "cross-encoder/ms-marco-MiniLM-L6-v2"
[models.whisper]
source = "openai/whisper-tiny"
[models.churn]
predictor = "churn:Churn"
{(ROOT / "examples/models/chat.toml").read_text()}
"""
CHURN = """
from batchwell import Predictor

class Churn(Predictor):
    def predict(self, batch):
        return batch["age"] * batch["income"]
"""
SCENES = {}

_CALL = ROOT / "tests/recordings/call.opus"
_PHOTOS = resources.files("sklearn") / "datasets/images"
_REVIEWS = "id,text\n1,Ada Lovelace loved London.\n2,The room was cold.\n"
_TICKETS = "id,subject,body\n1,Lost card,I left my card in a taxi.\n"
_TEAMS = {"billing", "cards", "other"}
_LONG = "The ferry leaves at dawn, and nobody came to open the door for us.\n\n" * 30


def scene(*pages):
    def register(function):
        SCENES.update(dict.fromkeys(pages, function))
        return function

    return register


def _copy(source, reader, name):
    (reader.folder / name).parent.mkdir(exist_ok=True)
    shutil.copy(source, reader.folder / name)


def _table(reader, name):
    return pd.read_parquet(reader.folder / name)


def _vectors(reader, name):
    return np.stack(_table(reader, name).output)


@scene("README.md")
def readme(reader):
    reader.write("reviews.csv", _REVIEWS)
    reader.write("tickets.csv", _TICKETS)
    reader.write("handbook/ferry.md", _LONG)
    yield
    assert "0 failed" in reader.said and "shutil.copytree" in reader.said  # From the demo.
    first, second = _table(reader, "names.parquet").output
    found = [(each["text"], each["label"]) for each in first]
    assert (found, list(second)) == ([("Ada Lovelace", "PER"), ("London", "LOC")], [])
    assert pd.read_csv(reader.folder / "teams.csv").output[0] in _TEAMS
    assert len(_vectors(reader, "index.parquet")) > 1 and '{"outputs":[[' in reader.said


@scene("examples/README.md")
def examples(reader):
    reader.write("in.csv", "id,text\n007,The house is wonderful.\n")
    _copy(_PHOTOS / "flower.jpg", reader, "photos/flower.jpg")
    (reader.folder / "photos/torn.jpg").write_bytes((_PHOTOS / "flower.jpg").read_bytes()[:9000])
    yield

    def run(name, arguments=""):
        return reader.run(f"python examples/{name}.py {arguments}").strip()

    assert run("custom") == "[8.0, 10.0]"
    assert run("stream", "'The house is wonderful.'") == "Das Haus ist wunderbar."
    assert "POSITIVE\ngerman: Das Haus" in run("pipeline", "'The house is wonderful.'")
    run("translate", "in.csv out.csv")
    translated = (reader.folder / "out.csv").read_text()
    assert '"007","The house is wonderful.","Das Haus ist' in translated
    assert "2 images, of which 1 failed" in run("classify_images", "photos out.jsonl")
    flower, torn = json_lines(reader.folder / "out.jsonl")
    assert flower["output_label"] and torn["output_label"] is None


@scene("docs/guide.md")
def guide(reader):
    _copy(_CALL, reader, "calls/call.opus")
    reader.write("calls/notes.csv", "file,agent\ncall.opus,7\n")
    for number, name in enumerate(["flower", "china", "flower"]):
        _copy(_PHOTOS / f"{name}.jpg", reader, f"photos/{number}.jpg")
    random = np.random.default_rng(0)
    table = pd.DataFrame({"age": random.integers(18, 80, 300), "spend": random.normal(size=300)})
    model = LogisticRegression().fit(table, table.age / 30 + table.spend > 1.5)
    joblib.dump(model, reader.folder / "model.joblib")
    table.rename("{:05}".format).to_csv(reader.folder / "customers.csv", index_label="id")
    yield
    assert "kind classify" in reader.said

    said = reader.python("print(frame.output.map(len).to_dict(), *frame)")
    assert said == "{1: 384, 2: 384} text output\n"

    (row,) = json_lines(reader.folder / "calls.jsonl")
    assert row["path"].endswith("call.opus") and "change the address" in row["output"]

    vectors = _vectors(reader, "photos.parquet")
    same, other = np.corrcoef(vectors)[0, [2, 1]]
    assert vectors.shape == (3, 384) and same > 0.999 and other < 0.5

    found = _table(reader, "churn.parquet")
    assert list(found.output) == list(model.predict(table)) and found.id[7] == "00007"


@scene("docs/chat.md")
def chat(reader):
    yield
    assert "tokens/s" in reader.said
    assert set(pd.read_csv(reader.folder / "sample.csv").output) <= _TEAMS
    found = pq.read_table(reader.folder / "triage.parquet")
    assert found["id"].to_pylist() == ["00123", "00124"]
    assert set(found["output_team"].to_pylist()) <= _TEAMS and found["output_urgent"].type == "bool"
    kind, *teams = reader.python("print(frame.output_urgent.dtype, *frame.output_team)").split()
    assert kind == "bool" and len(teams) == 2 and set(teams) <= _TEAMS

    said = reader.run("python examples/triage.py tickets.csv out.csv").strip()
    assert re.fullmatch(r"Sorted 2 tickets with \d{3} tokens, and 0 failed.", said)
    assert set(pd.read_csv(reader.folder / "out.csv").output_team) <= _TEAMS

    cut_off = "--model llm --prompt '{body}' --param max_new_tokens=2 --max-errors 100%"
    reader.run(f"batchwell run tickets.csv -o cut.csv {cut_off}", status=3)
    failure = json_lines(reader.folder / "cut.csv.errors.jsonl")[0]
    assert failure.keys() >= json.loads(reader.block("json")).keys()
    assert failure["cause"].startswith("The answer was cut off.")

    # No job here is long enough to show its progress.
    counts = {"done": 1, "total": 2, "seconds": 1.0, "prompt_tokens": 9, "completion_tokens": 1}
    rates = {"rows_per_s": 1.0, "tokens_per_s": 10.0}
    reader.said += progress.line(JobReport(id="", model="", state="running", **counts, **rates))


@scene("docs/search.md")
def search(reader):
    yield
    assert re.search(r"\d travel.md: A hotel .*\n.*\d \w+.md", reader.said)  # The best is first.


@scene("docs/own-model.md")
def own_model(reader):
    reader.leave_the_service()
    yield
    assert list(pd.read_csv(reader.folder / "lengths.csv").output) == [30, 50]


@scene("docs/service.md")
def service(reader):
    yield
    assert '{"outputs":[[' in reader.said and "private" not in reader.said
    assert _vectors(reader, "vectors.parquet").shape == (2, 384)


@scene("docs/files.md")
def files(reader):
    reader.write("reviews.csv", _REVIEWS)
    reader.write("customers.csv", "id,age,income,name,zip\n1,31,2.5,Ann,00123\n")
    yield
    assert _vectors(reader, "vectors.parquet").shape == (2, 384)
    for name in ("inferred.parquet", "typed.parquet"):
        assert list(_table(reader, name).output) == [31 * 2.5]
    reader.write("torn.csv", "text,n\n" + "Fine,1\n" * 41 + "Late,1,2\n")
    reader.run("batchwell run torn.csv -o torn.jsonl", status=3)
    (failure,) = json_lines(reader.folder / "torn.jsonl.errors.jsonl")
    shown = json.loads(reader.block("json"))
    assert failure.pop("cause").startswith(shown.pop("cause").removesuffix("..."))
    assert failure == shown


@scene("docs/passages.md", "docs/updates.md")
def documents(reader):
    pd.DataFrame({"text": [_LONG]}).to_parquet(reader.folder / "docs.parquet")
    reader.write("docs/ferry.md", "The ferry leaves at dawn.")
    yield
    rows = 1 if "updates" in reader.page else 3
    assert _vectors(reader, "index.parquet").shape == (rows, 384)


@scene("docs/postgres.md")
def postgres(reader):
    reader.write("manuals/ferry.md", _LONG)
    run = reader.database.run
    run("CREATE EXTENSION vector; CREATE SCHEMA search")
    run("CREATE TABLE docs (id int PRIMARY KEY, body text, embedding vector(384))")
    run("INSERT INTO docs VALUES (1, 'The ferry leaves at dawn.'), (2, 'Nobody came to us.')")
    yield
    assert len(run("TABLE search.passages")) > 1
    assert _vectors(reader, "vectors.parquet").shape == (2, 384)
    distances = run("SELECT output <=> embedding FROM docs JOIN vectors USING (id)")
    assert np.allclose(distances, [[0], [0]], atol=1e-3)


@scene("docs/models.md")
def models(reader):
    reader.leave_the_service()
    yield
    reader.python("""
import http.server, threading
from batchwell.testing import InProcess

class Echo(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.wfile.write(b'HTTP/1.0 200 OK\\r\\nContent-Type: application/json\\r\\n\\r\\n')
        self.wfile.write(f'"{self.path}"'.encode())

server = http.server.HTTPServer(("127.0.0.1", 0), Echo)
threading.Thread(target=server.serve_forever, daemon=True).start()
model = InProcess("geocoder:Geocoder", options={"url": f"http://127.0.0.1:{server.server_port}"})
assert model.infer(["Oslo"]) == ["/search?q=Oslo&lang=en"]
""")


@scene("docs/kinds.md")
def kinds(reader):
    reader.write("texts.csv", _REVIEWS)
    reader.write("tickets.csv", _REVIEWS)
    labels = {"id2label": {0: "contradiction", 1: "entailment"}, "tokens": {"model_max_length": 64}}
    tiny.save(reader.folder / "tiny-nli", "bert", "AutoModelForSequenceClassification", **labels)
    reader.write("tiny-nli/README.md", "---\npipeline_tag: zero-shot-classification\n---\n")
    yield
    vectors = _vectors(reader, "small.parquet")
    assert (vectors.shape, vectors.dtype) == ((2, 256), "float16")
    assert set(_table(reader, "teams.parquet").output_label) <= _TEAMS


@scene("docs/speech.md", "docs/openai.md")
def recordings(reader):
    _copy(_CALL, reader, "call.opus")
    _copy(_CALL, reader, "calls/call.opus")
    yield
    assert "change the address" in reader.said


@scene("docs/lookup.md")
def lookup(reader):
    np.save(reader.folder / "items.npy", np.ones((50, 4), "float32"))
    users = pd.DataFrame({"user_id": ["ann"], "vector": [[1.0, 2.0, 3.0, 4.0]]})
    users.to_parquet(reader.folder / "users.parquet")
    reader.write("my_model.py", reader.block("python"))
    reader.leave_the_service()
    reader.site.configure(reader.block("toml"))
    reader.site.worker("cpu")
    yield


@scene("docs/debugging.md")
def debugging(reader):
    reader.leave_the_service()
    yield
    reader.python("import test_scorer; test_scorer.test_it_scales()")
    reader.serve('[models.scorer]\npredictor = "my_model:Scorer"')
    call = "import batchwell; batchwell.Client().infer(['a row', 7])"
    reader.run(f'python -c "{call}"', status=1)


@scene("docs/versions.md")
def versions(reader):
    reader.serve('[models.mine]\npredictor = "predictors:Echo"')
    reader.write("my-model/weights.txt", "a secret")
    yield
    assert b"a secret" not in (reader.folder / "my-model.sealed").read_bytes()


_SHOP = """
import os
from celery import Celery

app = Celery(broker=(url := os.environ["BATCHWELL_REDIS_URL"]), backend=url)

@app.task
def fetch(table):
    return ["good", "bad"]

@app.task
def save(vectors):
    return [len(vector) for vector in vectors]

@app.task
def on_error(request, error, traceback):
    pass
"""


@scene("docs/celery.md")
def celery(reader):
    reader.write("shop.py", _SHOP)
    flags = ["--pool=solo", "--without-mingle", "--without-gossip", "--loglevel=info"]
    url = reader.cluster.url
    worker = reader.site.start("celery", "-A", "shop", "worker", *flags, BATCHWELL_REDIS_URL=url)
    yield
    until(lambda: "[384, 384]" in worker.log())


@scene("docs/batches.md")
def batches(reader):
    reader.write("requests.jsonl", reader.block("json"))
    yield
    for name in ("results.jsonl", "answers.jsonl"):
        (line,) = json_lines(reader.folder / name)
        assert len(line["response"]["body"]["data"][0]["embedding"]) == 384


@scene("docs/tuning.md")
def tuning(reader):
    reader.write("ranker.py", "from predictors import Echo\nclass Ranker(Echo):\n    example = 1")
    reader.serve(reader.block("toml"))
    yield
    reader.write("by-hand.json", reader.block("json"))
    assert profiles.load(reader.folder / "by-hand.json").ms_by_rows == {1: 2, 1024: 9}


@scene("docs/monitoring.md")
def monitoring(reader):
    yield
    http = reader.site.gateway(BATCHWELL_REDIS_URL=reader.cluster.url)
    http.infer(["a sentence"], "minilm")
    until(lambda: "route=POST:/v1/infer model=minilm" in http.process.log())
    reader.said += http.process.log()


@scene("docs/workers.md")
def workers(reader):
    reader.leave_the_service()
    reader.site.configure(PROBE)
    yield
    port = free_port()
    flags = ["-Q", "gpu1", f"--redis-port={port}", "--no-flower", "--no-gateway"]
    variables = {"BATCHWELL_REDIS_URL": None, "XDG_DATA_HOME": str(reader.folder / "data")}
    up = reader.site.start("batchwell", "up", *flags, **variables)
    until(lambda: up.require_running() or "Ready: " in up.log())
    (worker,) = (each for each in psutil.Process(up.pid).children() if "gpu1" in each.cmdline())
    worker.kill()
    until(lambda: "is back" in up.log())
    children.stop([up])
    reader.said += up.log()


@scene("docs/flower.md", "docs/deploying.md")
def any_model(reader):
    reader.leave_the_service()
    reader.site.configure(PROBE)
    yield
