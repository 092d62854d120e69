"""A report's state, rates and token counts in words, for every place that shows a job to people."""

from batchwell.store.reports import JobReport

ALL_FAILED = "all rows failed"


def state(report: JobReport) -> str:
    """A job that may have failed rows is "done" even if it has no others."""
    has_no_output = report.state == "done" and 0 < report.failed >= report.done - report.empty
    return ALL_FAILED if has_no_output else report.state


def rate(per_second: float) -> str:
    """A language model may take many seconds over a row, and that must not read as 0."""
    if 0 < per_second < 0.1:
        return f"{per_second:.3f}"
    return f"{per_second:.1f}" if 0 < per_second < 10 else f"{per_second:,.0f}"


def tokens(report: JobReport) -> str:
    """Empty unless the model counts its tokens."""
    if not (report.prompt_tokens or report.completion_tokens):
        return ""
    totals = f"{report.prompt_tokens:,} in, {report.completion_tokens:,} out"
    return f"{rate(report.tokens_per_s)} tokens/s ({totals})"


def waiting(report: JobReport) -> str:
    """It may quote a server, whose words must not control a terminal."""
    return "".join(filter(str.isprintable, report.waiting or "waiting for a worker")).rstrip(".")
