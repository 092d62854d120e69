"""Files of requests for the Batches API, and what their results must be."""

import json

import openai
from harness import until

EMBEDDINGS, CHAT, COMPLETIONS = "/v1/embeddings", "/v1/chat/completions", "/v1/completions"
ENDED = ("completed", "failed", "expired", "cancelled")

HELD = """
lease_s = 2
default_model = "vectors"
[models.vectors]
predictor = "predictors:Vectors"
[models.held]
predictor = "predictors:HeldVectors"
chunk_rows = 8
max_batch_rows = 8
"""


def line(id, url=EMBEDDINGS, **body):
    return {"custom_id": id, "method": "POST", "url": url, "body": body}


def numbered(count, model="vectors"):
    return [line(f"id-{n}", model=model, input=f"row {n}") for n in range(count)]


def encoded(lines):
    texts = (each if isinstance(each, str) else json.dumps(each) for each in lines)
    return "".join(f"{text}\n" for text in texts).encode()


def vectors_of(result):
    return [each["embedding"] for each in result["response"]["body"]["data"]]


def require_numbered(outputs, numbers):
    found = [(each["custom_id"], vectors_of(each)) for each in outputs]
    assert found == [(f"id-{n}", [[n, 2 * n]]) for n in numbers]


class Caller(openai.OpenAI):
    def __init__(self, http):
        super().__init__(base_url=f"{http.url}/v1", api_key="any", max_retries=0)

    def start(self, lines, endpoint=EMBEDDINGS):
        file = self.files.create(file=("requests.jsonl", encoded(lines)), purpose="batch")
        asked = {"input_file_id": file.id, "endpoint": endpoint, "completion_window": "24h"}
        return self.batches.create(**asked).id

    def when(self, id, condition):
        return until(lambda: condition(batch := self.batches.retrieve(id)) and batch)

    def ended(self, id):
        """The batch, its output and its errors."""
        batch = self.when(id, lambda batch: batch.status in ENDED)
        outputs, errors = map(self._lines, (batch.output_file_id, batch.error_file_id))
        counts = batch.request_counts
        assert (counts.completed, counts.failed) == (len(outputs), len(errors))
        assert counts.total == len(outputs) + len(errors)
        return batch, outputs, errors

    def _lines(self, id):
        if id is None:
            return []
        content, file = self.files.content(id).content, self.files.retrieve(id)
        assert (file.bytes, file.purpose) == (len(content), "batch_output")
        return list(map(json.loads, content.splitlines()))
