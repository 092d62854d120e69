"""The faults. None waits for the one before it to be mended, so they overlap."""

import itertools
import random
import signal
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import psutil

from batchwell import RedisUnavailableError
from batchwell.launch.children import Child, is_listening
from batchwell.system.processes import how_it_ended
from benchmarks.chaos.callers import Callers
from benchmarks.chaos.chat_server import ChatServer
from benchmarks.rig import Rig

LEASE_S = 3

_REDIS, _CHAT = "Redis", "chat"
# A fault that cannot strike just now lets one of the next few go first.
_LOOK_AHEAD = 8


class Faults:
    """A fault's method returns whether it struck."""

    def __init__(self, rig: Rig, chat: ChatServer, callers: Callers, dice: random.Random) -> None:
        self._rig, self._chat, self._callers, self._dice = rig, chat, callers, dice
        self._cures: dict[str, tuple[float, Callable[[], object]]] = {}
        """For each part that is down: when and how to bring it back."""
        self._struck: set[Child] = set()
        self._ready: set[int] = set()
        self.unbidden: list[str] = []
        """The processes that ended though no fault had struck them."""
        # Those that start no Python process cost little, and so come more often.
        self._kinds: dict[str, tuple[int, Callable[[], bool]]] = {
            "predictor killed": (4, self._kill_predictor),
            "worker killed": (1, partial(self._end_worker, Child.kill)),
            "worker's host lost": (1, partial(self._end_worker, rig.lose_host)),
            "worker stopped": (1, partial(self._end_worker, Child.terminate)),
            "worker frozen": (4, self._freeze_worker),
            "Redis killed": (5, self._kill_redis),
            "Redis frozen": (3, self._freeze_redis),
            "connections cut": (6, self._cut_connections),
            "gateway killed": (1, self._kill_gateway),
            "file job killed": (1, self._kill_file_job),
            "chat server away": (2, self._take_chat_away),
            "reload": (1, self._reload),
        }

    def strike(self, count: int, gap_s: float) -> Counter[str]:
        more = [kind for kind, (weight, _) in self._kinds.items() for _ in range(weight - 1)]
        plan = list(itertools.islice(itertools.cycle([*self._kinds, *more]), count))
        self._dice.shuffle(plan)
        struck = Counter(plan)
        while plan:
            self.mend(self._dice.uniform(0, 2) * gap_s)
            if _REDIS not in self._cures:
                self._ready = {worker.pid for worker in self._rig.ready()}
            if kind := next((k for k in plan[:_LOOK_AHEAD] if self._kinds[k][1]()), None):
                plan.remove(kind)
                self._callers.blows += kind.startswith("worker") and kind != "worker stopped"
                with self._rig.log.open("a") as log:
                    print(time.strftime("%X"), "FAULT:", kind, file=log)
        return struck

    def mend(self, seconds: float) -> None:
        rig, ends = self._rig, time.monotonic() + seconds
        while time.monotonic() < ends:
            time.sleep(0.03)
            for part, (moment, cure) in list(self._cures.items()):
                if moment < time.monotonic():
                    del self._cures[part]
                    cure()
            for queue in [queue for queue, each in rig.workers.items() if self._has_ended(each)]:
                rig.start_worker(queue)
            for port in [port for port, each in rig.gateways.items() if self._has_ended(each)]:
                rig.start_gateway(port, files="")

    def _has_ended(self, child: Child) -> bool:
        if (status := child.poll()) is not None and child not in self._struck:
            self.unbidden.append(f"{child.name} ended with {how_it_ended(status)}.")
        return status is not None

    def _for_a_while(self, part: str, most_s: float, cure: Callable[[], object]) -> bool:
        self._cures[part] = time.monotonic() + self._dice.uniform(0, most_s), cure
        return True

    def _victim(self, others: int = 0) -> Child | None:
        """A worker that is serving, while so many others are too."""
        sound = [w for w in self._rig.workers.values() if w not in self._struck]
        serving = [w for w in sound if w.pid in self._ready and w.name not in self._cures]
        return self._dice.choice(serving) if len(serving) > others else None

    def _kill_predictor(self) -> bool:
        with suppress(psutil.NoSuchProcess, IndexError):
            if worker := self._victim():
                family = psutil.Process(worker.pid).children()
                self._dice.choice([p for p in family if "batchwell.runtime" in p.cmdline()]).kill()
                return True
        return False

    def _end_worker(self, end: Callable[[Child], None]) -> bool:
        if worker := self._victim(others=1):
            self._struck.add(worker)
            end(worker)
        return bool(worker)

    def _freeze_worker(self) -> bool:
        worker = self._victim()
        return worker is not None and self._freeze(worker, 2 * LEASE_S)

    def _freeze_redis(self) -> bool:
        return _REDIS not in self._cures and self._freeze(self._rig.redis, 1)

    def _freeze(self, child: Child, most_s: float) -> bool:
        child.send_signal(signal.SIGSTOP)
        return self._for_a_while(child.name, most_s, partial(child.send_signal, signal.SIGCONT))

    def _kill_redis(self) -> bool:
        if _REDIS in self._cures:
            return False
        self._rig.kill_redis()
        return self._for_a_while(_REDIS, 1, self._rig.start_redis)

    def _cut_connections(self) -> bool:
        redis, kinds = self._rig.store.redis, ("normal", "pubsub")
        return self._tell_redis(lambda: [redis.client_kill_filter(_type=kind) for kind in kinds])

    def _reload(self) -> bool:
        model = self._dice.choice(["known", "known", "twice", "chat"])
        return self._tell_redis(partial(self._rig.store.registry.ask_for_reload, model))

    def _tell_redis(self, command: Callable[[], object]) -> bool:
        with suppress(RedisUnavailableError):
            if _REDIS not in self._cures:
                command()
                return True
        return False

    def _kill_gateway(self) -> bool:
        ((port, gateway),) = self._rig.gateways.items()
        if is_up := gateway not in self._struck and is_listening(port):
            self._struck.add(gateway)
            gateway.kill()
        return is_up

    def _kill_file_job(self) -> bool:
        if (command := self._callers.file_jobs.command) is None or command.poll() is not None:
            return False
        with suppress(psutil.NoSuchProcess):
            if psutil.Process(command.pid).net_connections():  # It is past its imports.
                command.kill()
                return True
        return False

    def _take_chat_away(self) -> bool:
        if _CHAT in self._cures:
            return False
        self._chat.is_away = True
        return self._for_a_while(_CHAT, 1, partial(setattr, self._chat, "is_away", False))
