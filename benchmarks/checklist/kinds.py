"""Small random models of the other kinds give on the card what they give on the CPU."""

from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from batchwell import ModelLoadError
from batchwell.testing import InProcess
from benchmarks import inputs
from benchmarks.bench import Lines
from benchmarks.checklist.host import DEVICE, HAS_GPU
from benchmarks.verdicts import COSINE, Verdict, agreement, attempt

_SHAPES: dict[str, Any] = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2}
_SHAPES |= {"num_attention_heads": 2, "vocab_size": 2000, "max_position_embeddings": 512}
_SPECIAL = {"pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 3}
_ENCODERS: dict[str, dict[str, Any]] = {
    "roberta": {},
    "mpnet": {},
    "modernbert": _SPECIAL | {"cls_token_id": 2, "sep_token_id": 3},
    "qwen3": {"num_key_value_heads": 1, "head_dim": 64},
}
_SCORE_SHIFT = 0.02


def kinds(folder: Path) -> Lines:
    texts = inputs.texts(None)[:24]

    def embed(architecture: str) -> Verdict:
        shapes = _SHAPES | _ENCODERS[architecture]
        return _vectors(inputs.random_model(folder / architecture, architecture, **shapes), texts)

    def classify() -> Verdict:
        loader = "AutoModelForSequenceClassification"
        source = inputs.random_model(
            folder / "classifier", "bert", loader, initializer_range=0.1, **_SHAPES
        )
        model, exact = _pair(source, kind="classify")
        found, wanted = (
            np.array([row["score"] for row in each.infer(texts)]) for each in (model, exact)
        )
        shift = abs(found - wanted).max()
        assert shift <= _SCORE_SHIFT, f"a score moves by {shift}"
        return f"{shift:.4f}", _choice(model)

    @cache
    def llama() -> str:
        shapes = {name: size for name, size in _SHAPES.items() if name != "vocab_size"}
        return inputs.random_chat_model(folder / "llama", num_key_value_heads=1, **shapes)

    def decode(kind: str) -> Verdict:
        """At fp32, as random weights give near ties that fewer bits would tip."""
        model, exact = _pair(llama(), kind=kind, precision="fp32")
        rows, greedy = texts[:8], {"max_new_tokens": 8}
        assert model.infer(rows, greedy) == exact.infer(rows, greedy), "greedy texts differ"
        sampled = greedy | {"temperature": 1, "top_p": 0.9, "seed": 1}
        first = model.infer(rows, sampled)
        assert first != model.infer(rows, greedy), "it does not sample"
        assert first[:1] == model.infer(rows[:1], sampled), "a seed gives another text alone"
        if kind == "chat":
            chosen = {"choices": ["yes", "no", "perhaps"]}
            assert model.infer(rows, chosen) == exact.infer(rows, chosen), "choices differ"
        return "ok", _choice(model)

    for architecture in _ENCODERS:
        yield attempt(f"`embed` with {architecture}", partial(embed, architecture), COSINE)
    yield attempt("`classify`: a score's shift", classify, f"<= {_SCORE_SHIFT}")
    for kind in ("generate", "chat"):
        yield attempt(f"`{kind}`: greedy, and with a seed", partial(decode, kind))
    yield attempt("`embed-image` with ResNet", partial(_resnet, folder / "resnet"), COSINE)
    yield attempt("`torch`", partial(_exported, "torch", _save_program, folder / "a.pt2"), COSINE)
    yield attempt("`onnx`", partial(_onnx, folder / "a.onnx"))


def _pair(source: str | Path, **settings: Any) -> tuple[InProcess, InProcess]:
    """The model on the device, and at fp32 on the CPU."""
    exact = settings | ({} if Path(source).is_file() else {"precision": "fp32"})
    return InProcess(source, device=DEVICE, **settings), InProcess(source, **exact)


def _choice(model: InProcess) -> str:
    choice = model.predictor.choice
    return f"{choice.runtime} at {choice.precision}" if choice else ""


def _vectors(source: str | Path, rows: Any, kind: str = "embed") -> Verdict:
    model, exact = _pair(source, kind=kind)
    return agreement(model.infer(rows), exact.infer(rows)), _choice(model)


def _resnet(folder: Path) -> Verdict:
    source = inputs.random_resnet(folder, depths=[1, 1], hidden_sizes=[32, 64])
    return _vectors(source, inputs.jpegs(6), "embed-image")


def _exported(kind: str, save: Callable[..., object], path: Path) -> Verdict:
    rows = torch.randn(4, 16)
    save(torch.nn.Linear(16, 8).eval(), (rows,), path)
    return _vectors(path, rows.numpy(), kind)


def _save_program(module: torch.nn.Module, example: Any, path: Path) -> None:
    torch.export.save(torch.export.export(module, example), path)


def _onnx(path: Path) -> Verdict:
    """Without the CUDA provider, the right answer on a card is to refuse."""
    import onnxruntime

    check = partial(_exported, "onnx", partial(torch.onnx.export, dynamo=False), path)
    if not HAS_GPU or "CUDAExecutionProvider" in onnxruntime.get_available_providers():
        return check()
    try:
        check()
    except ModelLoadError as error:
        assert "onnxruntime-gpu" in str(error), error
        return "refused", "onnxruntime-gpu is not installed, and it did not take the CPU"
    raise AssertionError("it ran on the CPU in silence")
