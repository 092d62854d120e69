"""Asks the model something before a job's rows are sent, such as for its tokenizer."""

from collections.abc import Callable
from contextlib import closing
from typing import Any

import numpy as np
import pyarrow as pa

from batchwell.celery_ext.app import App
from batchwell.files.causes import Causes
from batchwell.files.inflight import outcome
from batchwell.files.inflight.outcome import Outcome
from batchwell.files.inflight.pacing import Pacing
from batchwell.files.inflight.window import Window
from batchwell.files.inflight.workload import Sections
from batchwell.files.input.section import Inputs, Section
from batchwell.partial import PartialResult

_STEP_BYTES = 2**24


def ask(
    app: App,
    id: str,
    model: str,
    revisions: dict[str, str | None],
    check: Callable[[], None],
    params: dict[str, Any],
) -> Any:
    """It goes as a section of the job, so it is answered by the job's revision and then freed."""
    question = _Question(params)
    pacing = Pacing(model, None, _STEP_BYTES)
    with closing(Window(app, id, revisions, question, Causes(), pacing)) as window:
        next(window.outcomes(check))
    return question.answer


class _Question(Sections):
    def __init__(self, params: dict[str, Any]) -> None:
        self.params = params
        texts: Inputs = {None: pa.array([""])}
        self._sections = iter([Section(0, pa.table({}), texts, texts, np.arange(1), {}, 0)])

    def take(self, rows: int, nbytes: int) -> Section | None:
        return next(self._sections, None)

    def outcome(self, section: Section, result: PartialResult | None, causes: Causes) -> Outcome:
        assert result
        for error in result.errors.values():
            raise error
        self.answer = result.outputs[0]
        return outcome.of(section, None, causes, None, marks_truncated=False)
