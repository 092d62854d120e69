"""python -m benchmarks TEXTS.jsonl [MEASURE ...]"""

import os

from benchmarks import bench, measures
from worker_config.host import versions


def main() -> None:
    arguments = bench.parser("benchmarks", measures.ALL).parse_args()
    with bench.running(bench.read_texts(arguments.texts), arguments.rounds) as running:
        device = running.app.link.router.cluster().workers[0].device_name
        print(f"\n{device}, {os.cpu_count()} cores, {versions()}, {arguments.rounds} rounds\n")
        names = arguments.measures or measures.ALL
        bench.print_table(line for name in names for line in measures.ALL[name](running))


main()
