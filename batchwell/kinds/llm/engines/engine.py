"""What differs from one engine to the next: its command, and its fields beyond OpenAI's."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from batchwell.config.settings import ModelSettings
from batchwell.kinds.llm.backend import ChatParams
from batchwell.kinds.llm.remote import api

MODEL = "batchwell"
"""The name under which every engine serves its model."""


class Launch(NamedTuple):
    arguments: list[str]
    """Those beside the address and `engine_args`."""
    variables: dict[str, str]


class Engine:
    program: ClassVar[str]
    install: ClassVar[str]
    """The command that installs it."""
    reserved: ClassVar[dict[str, str]] = {
        "--host --port --api-key": "the engine is private to its predictor",
        "--model": "set source",
    }
    """The flags that `engine_args` must not hold, and why."""
    applies_stops: ClassVar[bool] = True
    """If not, it is sent no stop texts, and its stream is closed at the first."""
    slots: int
    spare_slots: int
    precision: str | None
    special_tokens: re.Pattern[str]
    has_template: bool

    def __init__(self, settings: ModelSettings, path: Path, device: str) -> None:
        self.settings, self.path, self.device = settings, path, device

    def launch(self, key: str, private: Path) -> Launch:
        """`private` is a folder that only this user can read, kept until the engine is ready."""
        raise NotImplementedError

    def inspect(self, get: Callable[[str], Any]) -> None:
        """Ask the running engine for something that needs its key."""
        get("/v1/models")

    def fields(self, asked: ChatParams) -> dict[str, Any]:
        """Those that constrain the answer, and that turn the engine's own samplers off."""
        raise NotImplementedError

    async def route(self, server: api.Api, body: dict[str, Any]) -> tuple[str, dict[str, Any]]:
        """Where to send a request, and in what form."""
        return f"/v1{api.path_of(body)}", body

    def advice_on_context(self) -> str:
        """A sentence to add when the engine refuses a prompt as too long."""
        return ""
