"""`python -m tasks ...` is `celery -A tasks ...`, even beside an application's own tasks.py."""

import sys

from tasks import app

sys.exit(app.start(sys.argv[1:]))
