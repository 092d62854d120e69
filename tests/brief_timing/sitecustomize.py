"""Python runs this as it starts, in the processes of a test that has the fixture `brief_timing`.

A model's first start then builds and runs each runtime once. It would do so four times or more,
to steady figures that no test reads.
"""

import sys
import time
from importlib.machinery import PathFinder, SourceFileLoader


def _once(run, is_cpu=False):
    started = time.perf_counter()
    run(0)
    return time.perf_counter() - started


def _shorten(tuning):
    speed = tuning.Tuner._speed

    def remembered(tuner, way, tokens, runner=None):
        known = vars(tuner).setdefault("known_speeds", {})
        if (way, tokens) not in known:
            known[way, tokens] = speed(tuner, way, tokens, runner)
        return known[way, tokens]

    tuning.Tuner._speed, tuning.speeds.least_seconds = remembered, _once


class _Loader(SourceFileLoader):
    def exec_module(self, module):
        super().exec_module(module)
        _shorten(module)


class _Finder:
    """Waits for the module to be imported, as it imports torch."""

    @staticmethod
    def find_spec(name, path, target=None):
        if name != "batchwell.kinds.autotune.tuning":
            return None
        spec = PathFinder.find_spec(name, path)
        spec.loader = _Loader(name, spec.origin)
        return spec


sys.meta_path.insert(0, _Finder)
