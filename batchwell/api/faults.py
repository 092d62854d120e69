"""Why a batch fails as a whole."""

import msgspec

from batchwell.errors import InputError

_SHOWN_FAULTS = 5


class Fault(msgspec.Struct):
    code: str
    message: str
    param: str | None = None
    line: int | None = None

    @property
    def summary(self) -> str:
        """For a list of everybody's batches, as the message may quote the line."""
        return f"{self.code} on line {self.line:,}." if self.line else f"{self.code}."

    def __str__(self) -> str:
        return f"Line {self.line:,}: {self.message}" if self.line else self.message


class InvalidBatchError(InputError):
    def __init__(self, faults: list[Fault]) -> None:
        more = ["There are more faults."] * (len(faults) > _SHOWN_FAULTS)
        super().__init__("\n".join([*map(str, faults[:_SHOWN_FAULTS]), *more]))
        self.faults = faults
