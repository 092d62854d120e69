"""python -m benchmarks.engines TEXTS.jsonl: a job through llama.cpp, against a bare client.

Both use the one server that the worker has started, in turns. The client keeps every slot full.
"""

import json
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from urllib.request import ProxyHandler, Request, build_opener

import psutil

from benchmarks import bench, conversion, inputs

_ROWS, _MOST_TOKENS = 32, 48
_ASKS = (
    "Is this about money? Answer yes or no.",
    "Give this a title.",
    "Say this in other words.",
    "What is this about? Answer in one word.",
)


class BareClient:
    def __init__(self) -> None:
        (server,) = (p for p in psutil.Process().children(True) if p.name() == "llama-server")
        flags = dict(zip(server.cmdline(), server.cmdline()[1:], strict=False))
        self._url = f"http://127.0.0.1:{flags['--port']}/v1/chat/completions"
        self._headers = {"Authorization": f"Bearer {server.environ()['LLAMA_API_KEY']}"}
        self._opener = build_opener(ProxyHandler({}))
        self.slots = int(flags["--parallel"])

    def infer(self, rows: list[str]) -> list[dict[str, Any]]:
        with ThreadPoolExecutor(self.slots) as threads:
            return list(threads.map(self._ask, rows))

    def _ask(self, row: str) -> dict[str, Any]:
        body = {"messages": [{"role": "user", "content": row}], "max_tokens": _MOST_TOKENS}
        body |= {"temperature": 0, "samplers": ["temperature"]}
        with self._opener.open(Request(self._url, json.dumps(body).encode(), self._headers)) as got:
            reply = json.load(got)
        return {"answer": reply["choices"][0]["message"]["content"]} | reply["usage"]


def llama_cpp(texts: list[str], rounds: int) -> bench.Lines:
    rows = [f"{text[:200]}\n\n{_ASKS[n % len(_ASKS)]}" for n, text in enumerate(texts[:_ROWS])]
    params = {"max_new_tokens": _MOST_TOKENS, "details": True}
    found: dict[str, list[dict[str, Any]]] = {}
    with tempfile.TemporaryDirectory(prefix="batchwell-") as folder:
        source = conversion.write_gguf(Path(folder, "smol.gguf"))
        # With no cache beyond its slots, the server cannot remember a row from an earlier turn.
        config = f'source = "{source}"\nengine_args = ["--cache-ram", "0"]\nchunk_rows = 8'
        with bench.serving(config) as service:
            bare = BareClient()
            bare.infer(["Say OK."] * bare.slots)
            seconds = bench.race(
                {
                    "Batchwell": lambda: found.update(
                        ours=service.client.submit(rows, params=params).get()
                    ),
                    "client": lambda: found.update(theirs=bare.infer(rows)),
                },
                rounds,
            )
    same = sum(a["answer"] == b["answer"] for a, b in zip(*found.values(), strict=True))
    ours, theirs = ([row["completion_tokens"] for row in each] for each in found.values())
    tokens = f"{min(ours)} to {max(ours)} tokens each; in all {sum(ours)} against {sum(theirs)}"
    yield "llama.cpp: answers", f"{same} of {len(rows)} the same", "but for near ties", tokens
    rates = f"{bench.rates(sum(ours), seconds, 'new tokens/s')}, in {bare.slots} slots"
    yield (
        "llama.cpp: a job",
        bench.ratio(seconds["client"], seconds["Batchwell"]),
        ">= 0.95x",
        rates,
    )


def main() -> None:
    arguments = bench.parser("benchmarks.engines", ["llama.cpp"]).parse_args()
    bench.print_table(llama_cpp(inputs.texts(arguments.texts), arguments.rounds))


if __name__ == "__main__":
    main()
