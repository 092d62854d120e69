"""Why a batch fails as a whole."""

import msgspec

from batchwell.errors import InputError

_SHOWN_FAULTS = 5


class Fault(msgspec.Struct):
    code: str
    message: str
    param: str | None = None
    line: int | None = None

    def __str__(self) -> str:
        return f"Line {self.line:,}: {self.message}" if self.line else self.message


class InvalidBatchError(InputError):
    def __init__(self, faults: list[Fault]) -> None:
        more = ["There are more faults."] * (len(faults) > _SHOWN_FAULTS)
        super().__init__("\n".join([*map(str, faults[:_SHOWN_FAULTS]), *more]))
        self.faults = faults
