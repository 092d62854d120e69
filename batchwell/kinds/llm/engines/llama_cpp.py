"""llama.cpp's `llama-server`, which runs a GGUF file."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar

from batchwell.config.settings import ModelSettings
from batchwell.data import failures
from batchwell.errors import InputError, ModelLoadError
from batchwell.kinds.llm import special_tokens
from batchwell.kinds.llm.backend import KEPT_CONSTRAINTS, ChatParams
from batchwell.kinds.llm.engines import gguf_header, grammars
from batchwell.kinds.llm.engines.engine import MODEL, Engine, Launch
from batchwell.kinds.llm.remote import api
from batchwell.weights import detection

_CPU_SLOTS, _GPU_SLOTS = 8, 16
# llama.cpp takes the memory for every slot's whole context when it starts.
_SLOT_TOKENS = 4096
_PRECISIONS = {None: None, 0: "fp32", 1: "fp16", 32: "bf16"}
_UNKNOWN, _CONTROL, _USER_DEFINED = 2, 3, 4


class LlamaCpp(Engine):
    program = "llama-server"
    install = "conda install -c conda-forge llama.cpp"
    reserved: ClassVar = Engine.reserved | {
        "--api-key-file --api-prefix --ssl-key-file": "the engine is private to its predictor",
        "-m -mu --model-url -hf -hfr --hf-repo -hff --hf-file": "set source",
        "-np --parallel": "set max_batch_rows",
        "--context-shift": "it would drop a part of a prompt in silence",
    }
    # It holds back what may begin a stop text, and never sends that if the limit comes first.
    applies_stops: ClassVar = False

    def __init__(self, settings: ModelSettings, path: Path, device: str) -> None:
        super().__init__(settings, path, device)
        if not path.is_file():
            raise ModelLoadError(f"llama.cpp runs only GGUF files. {detection.NAMING_GGUF}")
        header = gguf_header.metadata(path)
        template = header.get("tokenizer.chat_template", "")
        flags = {each.replace("_", "-") for each in settings.engine_args}
        self.has_template = bool(template or flags & {"--chat-template", "--chat-template-file"})
        tokens, types = (
            header.get(f"tokenizer.ggml.{key}", []) for key in ("tokens", "token_type")
        )
        added = (
            (token, type != _USER_DEFINED)
            for token, type in zip(tokens, types, strict=False)
            if type in (_UNKNOWN, _CONTROL, _USER_DEFINED)
        )
        self.special_tokens = special_tokens.of_model(added, template)
        self.precision = _PRECISIONS.get(header.get("general.file_type"), "quantized")
        self.slots = settings.max_batch_rows or (_CPU_SLOTS if device == "cpu" else _GPU_SLOTS)
        self.spare_slots = 0
        trained = header.get(f"{header.get('general.architecture')}.context_length", _SLOT_TOKENS)
        self._context = min(trained, _SLOT_TOKENS)
        self._grammars: dict[str, str] = {}

    def launch(self, key: str, private: Path) -> Launch:
        arguments = [
            *("--model", str(self.path), "--alias", MODEL, "--no-webui"),
            *("--parallel", str(self.slots), "--ctx-size", str(self.slots * self._context)),
            "--no-mmap",  # Mapped weights would change if a new version overwrote the file.
            "--no-prefill-assistant",  # As in the other forms, the answer is always a new turn.
            *("--cache-ram", "1024"),  # By default, 8 GiB fill with prompts that never return.
        ]
        if self.device == "cpu":
            arguments += ["--device", "none", "--threads", _threads()]
        return Launch(arguments, {"LLAMA_API_KEY": key})

    def inspect(self, get: Callable[[str], Any]) -> None:
        self._context = get("/props")["default_generation_settings"]["n_ctx"]

    def fields(self, asked: ChatParams) -> dict[str, Any]:
        # In transformers' order. Naming them leaves out min_p and the penalties.
        fields: dict[str, Any] = {"samplers": ["temperature", "top_k", "top_p"], "mirostat": 0}
        fields["top_k"] = asked.top_k or 0
        fields["timings_per_token"] = bool(asked.stops)  # A stream that is closed has no usage.
        if asked.choices:
            fields["grammar"] = grammars.of_choices(asked.choices)
        elif asked.schema is not None:
            fields["json_schema"] = asked.schema
        return fields

    async def route(self, server: api.Api, body: dict[str, Any]) -> tuple[str, dict[str, Any]]:
        """Its chat route takes thoughts out of an answer, and lets JSON begin with a fence."""
        rest = dict(body)
        if "json_schema" in rest:
            rest["grammar"] = await self._grammar(server, rest.pop("json_schema"))
        if "messages" in rest:
            filled = await server.post("/apply-template", {"messages": rest.pop("messages")})
            rest["prompt"] = filled["prompt"]
        return "/v1/completions", rest

    async def _grammar(self, server: api.Api, schema: dict[str, Any]) -> str:
        if (key := json.dumps(schema)) not in self._grammars:
            try:
                grammar = await grammars.of_schema(server, schema)
            except InputError as error:
                raise failures.blaming("schema", error) from None
            if len(self._grammars) >= KEPT_CONSTRAINTS:
                self._grammars.clear()
            self._grammars[key] = grammar
        return self._grammars[key]

    def advice_on_context(self) -> str:
        return (
            f" Its {self.slots} rows in flight share the --ctx-size in engine_args, which is "
            f"now {self.slots * self._context}."
        )


def _threads() -> str:
    """llama.cpp would count cores that this process may not use, and its threads spin."""
    return os.environ.get("OMP_NUM_THREADS") or str(len(os.sched_getaffinity(0)))
