"""python -m benchmarks.batch_chaos: checks every line of batches whose cluster is being killed."""

import argparse
import itertools
import json
import random
import sys
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

import openai
import psutil
from openai.types import Batch

from batchwell.system.ports import free_port
from benchmarks import batches
from benchmarks import rig as rigs
from benchmarks.rig import Rig

_T = TypeVar("_T")

WRONG = ("lost", "doubled", "wrong", "hung")

_MODEL = 'lease_s = 3\n[models.texts]\npredictor = "benchmarks.predictors:KnownTexts"'
_AT_ONCE, _MOST_LINES, _PATIENCE_S = 3, 2000, 180
_BAD_ONE_IN, _CANCELLED_ONE_IN = 101, 30


def inputs_of(line: int) -> list[int]:
    """One to three. The model fails at a negative one."""
    return [-1] if line % _BAD_ONE_IN == 0 else [3 * line + n for n in range(1 + line % 3)]


def judge(
    lines: int, is_cancelled: bool, outputs: list[bytes], errors: list[bytes]
) -> Counter[str]:
    """What is wrong with the results of a batch of so many lines."""
    seen, wrong = Counter[int](), 0
    for result in map(json.loads, outputs):
        seen[line := int(result["custom_id"])] += 1
        vectors = [each["embedding"] for each in result["response"]["body"]["data"]]
        wrong += vectors != [[n, 2 * n] for n in inputs_of(line)]
    for result in map(json.loads, errors):
        seen[line := int(result["custom_id"])] += 1
        wrong += not (is_cancelled if result["error"] else inputs_of(line) == [-1])
    lost = len(set(range(lines)) - seen.keys())
    return Counter(lost=lost, doubled=seen.total() - len(seen), wrong=wrong)


class Caller:
    """It asks any gateway that answers."""

    def __init__(self, ports: list[int], dice: random.Random) -> None:
        self._clients, self._dice = list(map(batches.client_of, ports)), dice

    def ask(self, call: Callable[[openai.OpenAI], _T]) -> _T:
        ends = time.monotonic() + _PATIENCE_S
        while time.monotonic() < ends:
            with suppress(openai.APIConnectionError):
                return call(self._dice.choice(self._clients))
            time.sleep(0.05)
        raise TimeoutError("No gateway answers.")

    def all(self) -> list[Batch]:
        return self.ask(lambda client: list(client.batches.list(limit=100)))

    def running(self) -> list[Batch]:
        return [batch for batch in self.all() if batch.status not in batches.ENDED]

    def keep_busy(self) -> None:
        running = self.running()
        for batch in running:
            if not self._dice.randrange(_CANCELLED_ONE_IN):
                with suppress(openai.ConflictError):
                    self._cancel(batch.id)
        for _ in range(_AT_ONCE - len(running)):
            self._create(self._dice.randint(1, _MOST_LINES))

    def judge(self, batch: Batch) -> Counter[str]:
        lines = int((batch.metadata or {})["lines"])
        if batch.status not in batches.ENDED:
            return Counter(hung=lines)
        files = map(self._lines, (batch.output_file_id, batch.error_file_id))
        counts = judge(lines, batch.status == "cancelled", *files)
        counts.update({"lines": lines, batch.status: 1})
        return counts

    def _create(self, lines: int) -> None:
        inputs = ([str(n) for n in inputs_of(line)] for line in range(lines))
        content = b"".join(batches.requests(inputs, "texts"))
        self.ask(lambda client: batches.create(client, content, {"lines": str(lines)}))

    def _cancel(self, id: str) -> None:
        self.ask(lambda client: client.batches.cancel(id))

    def _lines(self, id: str | None) -> list[bytes]:
        return self.ask(lambda client: client.files.content(id).content).splitlines() if id else []


class Kills:
    def __init__(self, rig: Rig, files: str | None, dice: random.Random) -> None:
        self._rig, self._files, self._dice = rig, files, dice
        self.kinds = {
            "a gateway": self._gateway,
            "a gateway's driver": self._driver,
            "a worker": self._worker,
            "Redis": self._redis,
        }

    def _gateway(self) -> None:
        port, gateway = self._dice.choice(list(self._rig.gateways.items()))
        gateway.kill()
        gateway.wait()
        self._rig.start_gateway(port, self._files)

    def _driver(self) -> None:
        gateways = [psutil.Process(each.pid) for each in self._rig.gateways.values()]
        while not (drivers := [child for each in gateways for child in each.children()]):
            time.sleep(0.05)
        with suppress(psutil.NoSuchProcess):
            self._dice.choice(drivers).kill()

    def _worker(self) -> None:
        queue, worker = self._dice.choice(list(self._rig.workers.items()))
        worker.kill()
        worker.wait()
        self._rig.start_worker(queue)

    def _redis(self) -> None:
        """It comes back empty."""
        self._rig.kill_redis()
        time.sleep(self._dice.uniform(0, 1))
        self._rig.start_redis()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.batch_chaos")
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0, help="fixes the choices, not the timing")
    parser.add_argument("--files", help="an empty store; by default a temporary folder")
    given = parser.parse_args()
    dice, started = random.Random(given.seed), time.monotonic()
    with rigs.running(2, _MODEL, fsync=None) as rig:
        for _ in range(2):
            rig.start_gateway(free_port(), given.files)
        caller, kills = Caller(list(rig.gateways), dice), Kills(rig, given.files, dice)
        plan = list(itertools.islice(itertools.cycle(kills.kinds), given.kills))
        dice.shuffle(plan)
        for kind in plan:
            caller.keep_busy()
            time.sleep(dice.uniform(0.2, 5))
            caller.keep_busy()
            kills.kinds[kind]()
        ends = time.monotonic() + _PATIENCE_S
        while caller.running() and time.monotonic() < ends:
            time.sleep(0.2)
        counts = sum(map(caller.judge, caller.all()), Counter())
        log = rig.log.read_text()
        if is_wrong := any(counts[word] for word in WRONG) or "cannot go on" in log:
            print(log[-20_000:], file=sys.stderr)
    kinds = ", ".join(f"{count} of {kind}" for kind, count in Counter(plan).items())
    print(f"{len(plan)} kills in {time.monotonic() - started:.0f} s: {kinds}")
    print("Batches", ", ".join(f"{word}: {counts[word]}" for word in batches.ENDED))
    print(f"Of {counts['lines']:,} lines,", ", ".join(f"{w}: {counts[w]}" for w in WRONG))
    sys.exit(is_wrong)


if __name__ == "__main__":
    main()
