"""Which of the target's rows a finished pass deletes, and when that looks like a mistake."""

import hashlib

from batchwell.errors import InputError
from batchwell.files.plan import Plan
from batchwell.files.postgres.ledger import Ledger, State, WholePass
from batchwell.files.postgres.target import Target
from batchwell.storage import places


def prune(
    target: Target, ledger: Ledger, plan: Plan, state: State, rows: int, may_replace: bool
) -> str | None:
    """Call it in the last transaction of a pass of `rows`. Returns a note for the user."""
    is_owned = state.made_in is not None or (plan.own_table and may_replace)
    if plan.limit is not None:
        says_so = plan.update and is_owned and state.made_in != state.number
        return "With --limit, no row is deleted from the table." if says_so else None
    before, state.whole = state.whole, WholePass(_origin(plan), rows)
    if state.made_in == state.number:
        return None
    if is_owned:
        if not plan.overwrite:
            _require_no_mistake(target, ledger, state, before, state.whole)
        gone = ledger.delete_gone(state)
        return f"Deleted {gone:,} rows, which the input no longer has." if gone else None
    if may_replace and (gone := ledger.count_gone(state)):
        return (
            f"{gone:,} of the table's rows are not in the input. They were left, as no job made "
            "the table. To have them deleted, give --own-table."
        )
    return None


def _require_no_mistake(
    target: Target, ledger: Ledger, state: State, before: WholePass | None, now: WholePass
) -> None:
    advice = "To have them deleted, give --overwrite in place of --update."
    if not now.rows and target.has_rows():
        raise InputError(
            f"The input has no rows, so those of {target.name.shown} were left. {advice}"
        )
    if before and before.origin != now.origin and 0 < before.rows <= ledger.count_unseen(state):
        raise InputError(
            f"Another input filled {target.name.shown}, and this one has none of its "
            f"{before.rows:,} rows. They were left, beside this one's. {advice} To keep both, read "
            "both in one job, or give each a table."
        )


def _origin(plan: Plan) -> str:
    named = [*map(places.shown, plan.input), plan.query, plan.from_table]
    return hashlib.sha256(ascii(named).encode()).hexdigest()
