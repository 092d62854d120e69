"""Fetches the model's tokenizer from its workers, since the job's host may not have its files."""

from collections.abc import Callable
from contextlib import closing
from typing import Any

import numpy as np
import pyarrow as pa

from batchwell.celery_ext.app import App
from batchwell.data import text_limit
from batchwell.data.text_limit import TextLimit
from batchwell.errors import ConfigError, InputError
from batchwell.files.causes import Causes
from batchwell.files.inflight import outcome
from batchwell.files.inflight.outcome import Outcome
from batchwell.files.inflight.pacing import Pacing
from batchwell.files.inflight.window import Window
from batchwell.files.inflight.workload import Sections, Workload
from batchwell.files.input.section import Inputs, Section
from batchwell.partial import PartialResult


def fetch(
    app: App,
    id: str,
    model: str,
    revisions: dict[str, str | None],
    workload: Workload,
    check: Callable[[], None],
) -> TextLimit:
    """It is asked for as a section of the job, so it is of the job's revision and is then freed."""
    question = _Question(workload.params)
    pacing = Pacing(model, None, workload.step_bytes)
    with closing(Window(app, id, revisions, question, Causes(), pacing)) as window:
        try:
            next(window.outcomes(check))
        except InputError as error:
            if text_limit.PARAM not in str(error):  # An earlier release has no field that says so.
                raise
            raise ConfigError(
                f"A worker of {model!r} is too old for --split. Upgrade it."
            ) from None
    return question.answer


class _Question(Sections):
    """One row, which the predictor process answers without its model."""

    def __init__(self, params: dict[str, Any]) -> None:
        self.params = params | {text_limit.PARAM: True}
        texts: Inputs = {None: pa.array([""])}
        self._sections = iter([Section(0, pa.table({}), texts, texts, np.arange(1), {}, 0)])

    def take(self, rows: int, nbytes: int) -> Section | None:
        return next(self._sections, None)

    def outcome(self, section: Section, result: PartialResult | None, causes: Causes) -> Outcome:
        assert result
        for error in result.errors.values():
            raise error
        self.answer = TextLimit.unpacked(result.outputs[0])
        return outcome.of(section, None, causes, None, marks_truncated=False)
