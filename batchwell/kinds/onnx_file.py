"""kind = "onnx": a model on ONNX Runtime."""

import logging
from pathlib import Path
from typing import Any

from batchwell.config.settings import ModelSettings
from batchwell.data.signature import Signature, Tensor
from batchwell.errors import ModelLoadError
from batchwell.kinds.exported import Arrays, Exported
from batchwell.kinds.kind import extra

onnxruntime = extra("onnxruntime", "onnx")
logger = logging.getLogger("batchwell")

_ENDING = "executionprovider"
_NVIDIAS = ("CUDAExecutionProvider", "TensorrtExecutionProvider")
_DTYPES = {"float": "float32", "double": "float64", "string": "str"}


class OnnxFile(Exported):
    def __init__(
        self, settings: ModelSettings, base: Path, providers: Any = (), **defaults: Any
    ) -> None:
        super().__init__(settings, base, **defaults)
        self._providers = [providers] if isinstance(providers, str) else providers

    def open(self, path: Path, device: str) -> Signature:
        wanted = self._providers or ["CPU" if device == "cpu" else "CUDA"]
        known = {name.lower(): name for name in onnxruntime.get_all_providers()}
        installed = onnxruntime.get_available_providers()
        chosen = []
        for each in wanted:
            options = {"name": each} if isinstance(each, str) else dict(each)
            asked = options.pop("name", "")
            if (name := known.get(asked.lower().removesuffix(_ENDING) + _ENDING)) is None:
                raise ModelLoadError(f"ONNX Runtime has no provider {asked!r}.")
            chosen += [(name, options)] if name in installed else []
        sessions = (_session(path, chosen[first:]) for first in range(len(chosen)))
        self._session: Any = next(filter(None, sessions), None)
        if self._session is None:
            raise ModelLoadError(
                f"None of the providers {wanted} works here, where ONNX Runtime has "
                f"{', '.join(installed)}. For CUDA and TensorRT: pip install onnxruntime-gpu"
            )
        inputs, outputs = self._session.get_inputs(), self._session.get_outputs()
        provider = self._session.get_providers()[0]
        return Signature(list(map(_described, inputs)), list(map(_described, outputs)), provider)

    def run(self, inputs: Arrays, outputs: list[str] | None) -> Arrays:
        names = outputs or [tensor.name for tensor in self.signature.outputs]
        return dict(zip(names, self._session.run(names, inputs), strict=True))


def _session(path: Path, providers: list[tuple[str, dict[str, Any]]]) -> Any:
    """A session on the first of the providers, or None if that one does not start."""
    first, _ = providers[0]
    if first in _NVIDIAS:
        onnxruntime.preload_dlls()  # pip installs CUDA and cuDNN where the linker does not look.
    options = onnxruntime.SessionOptions()
    # ONNX Runtime's idle threads would otherwise spin on the cores that the worker needs.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    try:
        # Its own fallback drops the providers' options, and moves to the CPU after any error.
        session = onnxruntime.InferenceSession(str(path), options, providers, enable_fallback=False)
    except (ValueError, RuntimeError) as error:
        if first == "CPUExecutionProvider":
            raise
        logger.warning("Passed over %s: %s", first, error)
        return None
    if session.get_providers()[0] != first:  # A provider whose libraries are missing is left out.
        logger.warning("Passed over %s: ONNX Runtime could not load it.", first)
        return None
    return session


def _described(node: Any) -> Tensor:
    if not node.type.startswith("tensor("):
        return Tensor(node.name)
    dtype = node.type.removeprefix("tensor(").removesuffix(")")
    shape = [size if isinstance(size, int) else -1 for size in node.shape]
    return Tensor(node.name, _DTYPES.get(dtype, dtype), shape or None)
