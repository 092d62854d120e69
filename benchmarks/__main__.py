"""python -m benchmarks TEXTS.jsonl [MEASURE ...]"""

import argparse
import os
from pathlib import Path

from benchmarks import bench, measures
from worker_config.host import versions


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument("texts", type=Path, help='JSON Lines, with a "text" in each')
    parser.add_argument("measures", nargs="*", help=f"default: {' '.join(measures.ALL)}")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    if unknown := set(arguments.measures) - measures.ALL.keys():
        parser.error(f"no such measure: {', '.join(unknown)}")
    with bench.running(bench.read_texts(arguments.texts), arguments.rounds) as running:
        device = running.app.link.router.cluster().workers[0].device_name
        print(f"\n{device}, {os.cpu_count()} cores, {versions()}, {arguments.rounds} rounds\n")
        names = arguments.measures or measures.ALL
        bench.print_table(line for name in names for line in measures.ALL[name](running))


main()
