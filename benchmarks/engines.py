"""python -m benchmarks.engines TEXTS.jsonl: a job through llama.cpp, against a bare client.

Both use the one server that the worker has started, in turns. The client keeps every slot full,
with as many requests again waiting in the server, so that no slot idles during a round trip.
"""

import json
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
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
# With no cache beyond its slots, the server cannot remember a row from an earlier turn. conda's
# build is slow at 16-bit attention, which would hide a client's overhead.
_ARGS = ["--cache-ram", "0", "--metrics", "-fa", "off", "-ctk", "f32", "-ctv", "f32"]


class BareClient:
    def __init__(self) -> None:
        (server,) = (p for p in psutil.Process().children(True) if p.name() == "llama-server")
        flags = dict(zip(server.cmdline(), server.cmdline()[1:], strict=False))
        self._url = f"http://127.0.0.1:{flags['--port']}"
        self._headers = {"Authorization": f"Bearer {server.environ()['LLAMA_API_KEY']}"}
        self._opener = build_opener(ProxyHandler({}))
        self.slots = int(flags["--parallel"])

    def infer(self, rows: list[str]) -> list[dict[str, Any]]:
        with ThreadPoolExecutor(2 * self.slots) as threads:
            return list(threads.map(self._ask, rows))

    def steps(self) -> float:
        """The batches that the server has run. A client that leaves slots empty needs more."""
        with self._opener.open(Request(f"{self._url}/metrics", None, self._headers)) as got:
            lines = (line.split() for line in got.read().decode().splitlines())
            return next(float(line[1]) for line in lines if line[:1] == ["llamacpp:n_decode_total"])

    def _ask(self, row: str) -> dict[str, Any]:
        body = {"messages": [{"role": "user", "content": row}], "max_tokens": _MOST_TOKENS}
        body |= {"temperature": 0, "samplers": ["temperature"]}
        url = f"{self._url}/v1/chat/completions"
        with self._opener.open(Request(url, json.dumps(body).encode(), self._headers)) as got:
            reply = json.load(got)
        return {"answer": reply["choices"][0]["message"]["content"]} | reply["usage"]


def llama_cpp(texts: list[str], rounds: int) -> bench.Lines:
    rows = [f"{text[:200]}\n\n{_ASKS[n % len(_ASKS)]}" for n, text in enumerate(texts[:_ROWS])]
    params = {"max_new_tokens": _MOST_TOKENS, "details": True}
    found: dict[str, list[dict[str, Any]]] = {}
    with tempfile.TemporaryDirectory(prefix="batchwell-") as folder:
        source = conversion.write_gguf(Path(folder, "smol.gguf"))
        config = f'source = "{source}"\nengine_args = {_ARGS}\nchunk_rows = 8'
        with bench.serving(config) as service:
            bare = BareClient()
            ways: dict[str, Callable[[list[str]], Any]] = {
                "Batchwell": lambda rows: service.client.submit(rows, params=params).get(),
                "client": bare.infer,
            }
            steps = dict.fromkeys(ways, 0.0)

            def run(name: str) -> None:
                before = bare.steps()
                found[name] = ways[name](rows)
                steps[name] += (bare.steps() - before) / rounds

            for way in ways.values():
                way([f"{text[:200]}\n\n{_ASKS[0]}" for text in texts[-bare.slots :]])
            seconds = bench.race({name: partial(run, name) for name in ways}, rounds)
    same = sum(a["answer"] == b["answer"] for a, b in zip(*found.values(), strict=True))
    ours, theirs = ([row["completion_tokens"] for row in each] for each in found.values())
    tokens = f"{min(ours)} to {max(ours)} tokens each; in all {sum(ours)} against {sum(theirs)}"
    yield "llama.cpp: answers", f"{same} of {len(rows)} the same", "but for near ties", tokens
    rates = f"{bench.rates(sum(ours), seconds, 'new tokens/s')}, in {bare.slots} slots"
    rates += f"; steps: {', '.join(f'{name} {count:.0f}' for name, count in steps.items())}"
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
