"""Labels each image in a folder. One that cannot be read fails alone."""

import sys

from batchwell import Client

with Client() as client:
    folder, output = sys.argv[1:]
    report = client.run(folder, output, "resnet")
    print(f"{report.done:,} images, of which {report.failed:,} failed.")
