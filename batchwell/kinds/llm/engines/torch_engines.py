"""vLLM and SGLang, which both run a folder in transformers' format. Both cache prefixes unasked."""

import json
from pathlib import Path
from typing import Any, ClassVar

from batchwell.config.settings import ModelSettings
from batchwell.errors import ModelLoadError
from batchwell.kinds.llm import special_tokens
from batchwell.kinds.llm.backend import ChatParams
from batchwell.kinds.llm.engines import grammars
from batchwell.kinds.llm.engines.engine import MODEL, Engine, Launch

_CPU_SLOTS, _GPU_SLOTS = 32, 256
_DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}


class _TorchEngine(Engine):
    reserved: ClassVar = Engine.reserved | {
        "--served-model-name --uds --ssl-keyfile": "the engine is private to its predictor",
        "--dtype": "set precision",
        "--trust-remote-code": "set trust_remote_code",
        "--revision": 'pin the source, as in "owner/model@revision"',
    }

    def __init__(self, settings: ModelSettings, path: Path, device: str) -> None:
        super().__init__(settings, path, device)
        if not (path / "config.json").exists():
            raise ModelLoadError(f"{path} is not a folder with a config.json.")
        self.precision = settings.precision if settings.precision in _DTYPES else None
        self.slots = settings.max_batch_rows or (_CPU_SLOTS if device == "cpu" else _GPU_SLOTS)
        self.spare_slots = min(self.slots // 16, 8)
        added, template = _added_tokens_and_template(path)
        self.special_tokens = special_tokens.of_model(added, template)
        flags = (each.replace("_", "-").partition("=")[0] for each in settings.engine_args)
        self.has_template = bool(template) or "--chat-template" in flags

    def _arguments(self) -> list[str]:
        arguments = [
            "--served-model-name",
            MODEL,
            "--dtype",
            _DTYPES.get(self.precision or "", "auto"),
        ]
        return arguments + ["--trust-remote-code"] * self.settings.trust_remote_code


class Vllm(_TorchEngine):
    program = "vllm"
    install = "pip install vllm"
    reserved: ClassVar = _TorchEngine.reserved | {"--max-num-seqs": "set max_batch_rows"}

    def launch(self, key: str, private: Path) -> Launch:
        arguments = [
            *("serve", str(self.path), *self._arguments(), "--max-num-seqs", str(self.slots)),
            *("--generation-config", "vllm"),  # And not the samplers in the model's own file.
            "--disable-uvicorn-access-log",
        ]
        return Launch(arguments, {"VLLM_API_KEY": key, "VLLM_NO_USAGE_STATS": "1"})

    def fields(self, asked: ChatParams) -> dict[str, Any]:
        if asked.choices:
            return {"structured_outputs": {"choice": asked.choices}}
        return {} if asked.schema is None else {"structured_outputs": {"json": asked.schema}}


class Sglang(_TorchEngine):
    program = "sglang"
    install = "pip install sglang"
    reserved: ClassVar = _TorchEngine.reserved | {
        "--model-path": "set source",
        "--config": "the engine's key is passed in one",
        "--max-running-requests": "set max_batch_rows",
        "--allow-auto-truncate": "it would drop a part of a prompt in silence",
    }

    def launch(self, key: str, private: Path) -> Launch:
        # It reads its key from no variable, and any user can see a flag.
        (config := private / "key.yaml").write_text(json.dumps({"api-key": key}))
        arguments = [
            *("serve", "--model-path", str(self.path), *self._arguments(), "--config", str(config)),
            *("--max-running-requests", str(self.slots), "--log-level-http", "warning"),
            *("--sampling-defaults", "openai"),  # And not the samplers in the model's own file.
        ]
        return Launch(arguments + ["--device", "cpu"] * (self.device == "cpu"), {})

    def fields(self, asked: ChatParams) -> dict[str, Any]:
        if asked.choices:
            return {"ebnf": grammars.of_choices(asked.choices)}
        if asked.schema is None:
            return {}
        described = {"name": "answer", "schema": asked.schema, "strict": True}
        return {"response_format": {"type": "json_schema", "json_schema": described}}


def _added_tokens_and_template(folder: Path) -> tuple[list[tuple[str, bool]], str]:
    def read(name: str) -> dict[str, Any]:
        return json.loads((folder / name).read_bytes()) if (folder / name).exists() else {}

    tokenizer, config = read("tokenizer.json"), read("tokenizer_config.json")
    added = [*tokenizer.get("added_tokens", []), *config.get("added_tokens_decoder", {}).values()]
    if not added:
        raise ModelLoadError(
            "Its tokenizer's files list no special tokens, so a row could end its own turn. Save "
            "the tokenizer again with transformers' save_pretrained."
        )
    templates = [file.read_text() for file in folder.glob("chat_template.*")]
    template = "".join([*templates, str(config.get("chat_template") or "")])
    return [(each["content"], each.get("special", False)) for each in added], template
