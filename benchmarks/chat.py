"""python -m benchmarks.chat TEXTS.jsonl [MEASURE ...]: the `chat` kind in process, as a service.

Both sides run at fp32 and decode greedily. Every round has new texts, so that no prompt is cached.
"""

import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import cache, partial
from itertools import cycle, islice
from typing import Any

import jsonschema
import torch
import transformers

from benchmarks import bench, inputs

SOURCE = "HuggingFaceTB/SmolLM2-135M-Instruct"

_TASKS = (
    "Summarize in one short sentence: {}",
    "Give this text a title: {}",
    "Write a reply to this message: {}",
    "Rewrite this in simple words: {}",
)
_NEW_TOKENS = 48
_TOPICS = {
    "cards": "ordering, activating, losing or blocking a bank card, its PIN and its delivery",
    "payments": "a purchase that was declined, charged twice, is pending or is not recognised",
    "transfers": "sending or receiving money, how long that takes, and transfers that failed",
    "cash": "cash machines, withdrawals, their limits, and receiving the wrong amount",
    "fees": "charges of any kind, exchange rates, and the currencies that can be held",
    "account": "opening or closing an account, proving one's identity, and personal details",
    "politics": "governments, elections, parliaments, laws, diplomacy and political parties",
    "sport": "matches, races, tournaments, athletes, coaches, teams and their results",
    "crime": "the police, arrests, trials, sentences, victims and investigations",
    "culture": "film, music, television, books, fashion, celebrities and the royal family",
    "disasters": "storms, floods, earthquakes, fires, accidents and rescue work",
    "other": "anything that fits none of the topics above, or that is too short to tell",
}
_INSTRUCTION = (
    "You sort messages from a bank's customers and sentences from the news by topic. Read the "
    "text, and answer with the one topic that fits it best, and nothing else. The topics are:\n"
    + "".join(f"- {topic}: {meaning}.\n" for topic, meaning in _TOPICS.items())
)
_SCHEMA = {
    "type": "object",
    "properties": {
        "topic": {"enum": list(_TOPICS)},
        "is_question": {"type": "boolean"},
        "keywords": {"type": "array", "items": {"type": "string", "maxLength": 20}, "maxItems": 3},
    },
    "required": ["topic", "is_question", "keywords"],
}
# Two logits this close are a tie, which the order of a sum may tip either way.
_NEAR_TIE = 1e-3


class Match:
    """The service and the library, with one model and one supply of texts."""

    def __init__(self, service: bench.Service, texts: list[str], rounds: int) -> None:
        self.client, self.rounds, self.texts = service.client, rounds, cycle(texts)
        self.pipeline = transformers.pipeline("text-generation", SOURCE, dtype=torch.float32)
        self.model, self.tokenizer = self.pipeline.model, self.pipeline.tokenizer
        self.generate(self.tasks(2), 2, 2)

    def tasks(self, count: int) -> list[str]:
        return [task.format(next(self.texts)) for task in islice(cycle(_TASKS), count)]

    def job(self, rows: list[str], **params: Any) -> list[Any]:
        return self.client.submit(rows, params={"max_new_tokens": _NEW_TOKENS} | params).get()

    def prompt(self, row: str) -> list[int]:
        return self.tokenizer.apply_chat_template(_turn(row), add_generation_prompt=True).input_ids

    def generate(self, rows: list[str], new_tokens: int, size: int) -> None:
        prompts = sorted(map(self.prompt, rows), key=len)
        for at in range(0, len(prompts), size):
            batch = {"input_ids": prompts[at : at + size]}
            padded = self.tokenizer.pad(batch, padding_side="left", return_tensors="pt")
            made = self.model.generate(**padded, max_new_tokens=new_tokens, do_sample=False)
            self.tokenizer.batch_decode(made[:, padded.input_ids.shape[1] :])


def _turn(row: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": row}]


def _fastest(seconds_at: Callable[[int], float], size: int, most: int) -> tuple[int, list[int]]:
    """Doubles and halves the size, until the best has a slower one or a bound on both sides."""
    tried = {size: seconds_at(size)}
    while untried := {min(2 * size, most), max(size // 2, 1)} - tried.keys():
        tried[max(untried)] = seconds_at(max(untried))
        size = min(tried, key=tried.__getitem__)
    return size, sorted(tried)


def _against_generate(
    match: Match, draw: Callable[[], list[str]], size: int, **params: Any
) -> tuple[str, str]:
    """The first round searches for the best batch size, starting from `size`."""
    seconds: dict[str, list[float]] = {"Batchwell": [], "generate": []}
    tried: list[int] = []
    for _ in range(match.rounds):
        rows = draw()
        seconds["Batchwell"].append(bench.timed(match.job, rows, **params))
        seconds_at = cache(partial(bench.timed, match.generate, rows, params["max_new_tokens"]))
        if not tried:
            size, tried = _fastest(seconds_at, size, len(rows))
        seconds["generate"].append(seconds_at(size))
    rates = bench.rates(60 * len(rows), seconds, "rows a minute")
    detail = f"{rates} in batches of {size}, the best of {tried}; {len(rows)} rows"
    return bench.ratio(seconds["generate"], seconds["Batchwell"]), detail


def pipeline(match: Match) -> bench.Lines:
    """The pipeline takes one row at a time, so a sample gives its speed, in new tokens."""
    seconds: dict[str, list[float]] = {"Batchwell": [], "pipeline": []}
    for _ in range(match.rounds):
        rows, started = match.tasks(64), time.perf_counter()
        counts = [row["completion_tokens"] for row in match.job(rows, details=True)]
        seconds["Batchwell"].append((time.perf_counter() - started) / sum(counts))
        sample = [_turn(row) for row in rows[:4]]
        took = bench.timed(match.pipeline, sample, max_new_tokens=_NEW_TOKENS, do_sample=False)
        seconds["pipeline"].append(took / sum(counts[:4]))
    figure = bench.ratio(seconds["pipeline"], seconds["Batchwell"])
    detail = f"{bench.rates(1, seconds, 'new tokens/s')}; answers of {bench.spread(counts)} tokens"
    yield "Against the pipeline", figure, ">= 3x", detail


def generate(match: Match) -> bench.Lines:
    draw = partial(match.tasks, 64)
    figure, detail = _against_generate(match, draw, 32, max_new_tokens=_NEW_TOKENS)
    yield "Against `generate` on sorted batches", figure, ">= 1.3x", detail


def labels(match: Match) -> bench.Lines:
    """`generate` is not constrained, and stops at the length of the longest label."""

    def draw() -> list[str]:
        # Each round's instruction starts differently, so each round has to compute it.
        start = f"Batch {time.monotonic_ns() % 1000}. {_INSTRUCTION}\nText: "
        return [start + text for text in islice(match.texts, 16)]

    longest = max(len(match.tokenizer.encode(topic)) for topic in _TOPICS)
    params = {"choices": list(_TOPICS), "max_new_tokens": longest + 1}
    figure, detail = _against_generate(match, draw, 4, **params)
    shared = len(match.tokenizer.encode(_INSTRUCTION))
    yield "Labelling, against `generate`", figure, ">= 3x", f"{detail} share {shared} tokens"


def live(match: Match) -> bench.Lines:
    """One row's prefill is an idle request for one token, less the round trip of a refused one."""

    def first_tokens(count: int) -> Iterator[float]:
        for row in match.tasks(count):
            time.sleep(0.15)
            started = time.perf_counter()
            with closing(match.client.stream([row], params={"max_new_tokens": 8})) as pieces:
                next(pieces)
                took = time.perf_counter() - started
            yield 1000 * took

    idle = list(first_tokens(32))
    trips = [bench.timed(match.client.infer, [[]], partial=True) for _ in range(9)]
    prefill = statistics.median(idle) - 1000 * statistics.median(trips)
    job = match.client.submit(match.tasks(1024), params={"max_new_tokens": _NEW_TOKENS})
    time.sleep(3)
    busy = list(first_tokens(32))
    assert job.cancel(), "The job ended too soon."
    yield (
        "A live caller's first token beside a job, ms",
        bench.spread(busy),
        f"<= {2 * statistics.median(idle) + prefill:.0f}",
        f"idle {bench.spread(idle)}, of which prefill {prefill:.0f}",
    )


def answers(match: Match) -> bench.Lines:
    rows, same, ties = match.tasks(12), 0, 0
    options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    for row, ours in zip(rows, match.job(rows), strict=True):
        prompt = torch.tensor([match.prompt(row)])
        made = match.model.generate(prompt, max_new_tokens=_NEW_TOKENS, **options)
        ids = made.sequences[0, prompt.shape[1] :]
        texts = match.tokenizer.batch_decode(
            [ids[: at + 1] for at in range(len(ids))], skip_special_tokens=True
        )
        if ours == texts[-1]:
            same += 1
            continue
        at = next((at for at, text in enumerate(texts) if not ours.startswith(text)), -1)
        best, second = made.logits[at][0].topk(2).values
        ties += bool(best - second < _NEAR_TIE)
    figure = f"{same} the same, {ties} near ties, {len(rows) - same - ties} others"
    yield "Greedy answers, against `generate` alone", figure, "no others", f"{len(rows)} rows"


def valid(match: Match) -> bench.Lines:
    rows = [f"{_INSTRUCTION}\nText: {text}" for text in islice(match.texts, 32)]
    checks: dict[str, tuple[Any, Callable[[Any], bool]]] = {
        "choices": (list(_TOPICS), _TOPICS.__contains__),
        "schema": (_SCHEMA, jsonschema.Draft202012Validator(_SCHEMA).is_valid),
    }
    for name, (constraint, is_valid) in checks.items():
        found = match.job(rows, temperature=1, max_new_tokens=256, **{name: constraint})
        figure = f"{sum(map(is_valid, found))} of {len(rows)}"
        yield f"Valid answers under `{name}`", figure, "all", "sampled at temperature 1"


MEASURES = {each.__name__: each for each in (pipeline, generate, labels, answers, valid, live)}


def main() -> None:
    parser = bench.parser("benchmarks.chat", MEASURES)
    parser.set_defaults(rounds=2)
    arguments = parser.parse_args()
    transformers.logging.set_verbosity_error()
    with bench.serving(f'kind = "chat"\nsource = "{SOURCE}"\nprecision = "fp32"') as service:
        match = Match(service, inputs.texts(arguments.texts), arguments.rounds)
        bench.print_table(
            line for name in arguments.measures or MEASURES for line in MEASURES[name](match)
        )


if __name__ == "__main__":
    main()
