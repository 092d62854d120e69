"""python -m benchmarks [TEXTS.jsonl [MEASURE ...]] [--peers PYTHON] [--infinity PYTHON]"""

import os
import tempfile
from pathlib import Path

import torch

from batchwell.system.processor import processor_name
from benchmarks import bench, checks, gateway, inputs, int8, models, rivals, service
from worker_config.node.host import installed_versions

_MEASURES = {
    measure.__name__: measure
    for measure in (
        *(checks.checks, models.accuracy, rivals.peers, models.images, models.latency),
        *(service.free, service.calls, service.scaling, service.array, service.chunks),
        *(gateway.http, gateway.overload, int8.int8),
    )
}


def main() -> None:
    has_gpu = torch.cuda.is_available()
    parser = bench.parser("benchmarks", _MEASURES)
    parser.add_argument("--peers", type=Path, help="the interpreter of the peers' environment")
    parser.add_argument("--infinity", type=Path, help="the interpreter of Infinity's")
    parser.add_argument("--rows", type=int, default=32768 if has_gpu else 1024, help="of a job")
    parser.add_argument("--chart", type=Path, help="an SVG file to write")
    given = parser.parse_args()
    device = torch.cuda.get_device_name() if has_gpu else processor_name()
    print(f"{device}, {os.cpu_count()} cores, {installed_versions()}, {given.rounds} rounds\n")
    with tempfile.TemporaryDirectory(prefix="batchwell-") as name:
        texts, folder = inputs.texts(given.texts), Path(name)
        texts *= -(-given.rows // len(texts))
        options = {
            name: getattr(given, name) for name in ("rounds", "rows", "peers", "infinity", "chart")
        }
        run = bench.Bench(texts, inputs.encoder(folder), folder, **options)
        bench.print_table(
            line for name in given.measures or _MEASURES for line in _MEASURES[name](run)
        )
    for head, *lines in run.appendix:
        print()
        bench.print_table(lines, head)


main()
