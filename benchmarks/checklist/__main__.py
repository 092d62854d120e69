"""One item's process: `python -m benchmarks.checklist MODULE:FUNCTION RESULTS`."""

import faulthandler
import json
import pkgutil
import signal
import sys
from pathlib import Path

faulthandler.enable()
faulthandler.register(signal.SIGUSR1)
function, results = sys.argv[1], Path(sys.argv[2])
with results.open("w", buffering=1) as file:
    for line in pkgutil.resolve_name(function)(results.parent):
        print(json.dumps(line), file=file)
