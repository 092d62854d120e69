"""python -m benchmarks [TEXTS.jsonl [MEASURE ...]] [--peers PYTHON] [--infinity PYTHON]

python -m benchmarks --checklist [ITEM ...] [--logs FOLDER]
"""

import argparse
import os
import pkgutil
import sys
import tempfile
from pathlib import Path

from batchwell.system.processor import processor_name
from benchmarks import bench
from benchmarks.checklist import runner
from worker_config.node.host import installed_versions

# Each measure's module. It is imported only if it runs, as a host may lack another's libraries.
_MEASURES = {
    "checks": "checks",
    "accuracy": "models",
    "peers": "rivals",
    "int8": "int8",
    **dict.fromkeys(("images", "latency"), "models"),
    **dict.fromkeys(("free", "calls", "scaling", "array", "chunks"), "service"),
    **dict.fromkeys(("http", "overload"), "gateway"),
}


def main() -> None:
    parser = bench.parser("benchmarks", _MEASURES)
    parser.add_argument("--peers", type=Path, help="the interpreter of the peers' environment")
    parser.add_argument("--infinity", type=Path, help="the interpreter of Infinity's")
    parser.add_argument("--rows", type=int, help="of a job. Default: 1024, or 32768 on a GPU")
    parser.add_argument("--chart", type=Path, help="an SVG file to write")
    parser.add_argument(
        "--checklist", nargs="*", choices=runner.ITEMS, help="check a GPU, in place of the measures"
    )
    parser.add_argument("--logs", type=Path, default=Path("build"), help="the checklist's folder")
    given = parser.parse_args()
    if given.checklist is None:
        _measure(given)
    elif given.texts:
        parser.error("the checklist makes up its own texts")
    elif not runner.run(given.checklist or list(runner.ITEMS), given.logs):
        sys.exit(1)


def _measure(given: argparse.Namespace) -> None:
    import torch

    from benchmarks import inputs

    has_gpu = torch.cuda.is_available()
    given.rows = given.rows or (32768 if has_gpu else 1024)
    device = torch.cuda.get_device_name() if has_gpu else processor_name()
    print(f"{device}, {os.cpu_count()} cores, {installed_versions()}, {given.rounds} rounds\n")
    measures = [
        pkgutil.resolve_name(f"benchmarks.{_MEASURES[name]}:{name}")
        for name in given.measures or _MEASURES
    ]
    with tempfile.TemporaryDirectory(prefix="batchwell-") as name:
        texts, folder = inputs.texts(given.texts), Path(name)
        texts *= -(-given.rows // len(texts))
        options = {
            name: getattr(given, name) for name in ("rounds", "rows", "peers", "infinity", "chart")
        }
        run = bench.Bench(texts, inputs.encoder(folder), folder, **options)
        bench.print_table(line for measure in measures for line in measure(run))
    for head, *lines in run.appendix:
        print()
        bench.print_table(lines, head)


main()
