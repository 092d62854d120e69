"""The model in each form that a peer could run it in."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import onnxruntime
from sentence_transformers import SentenceTransformer, export_optimized_onnx_model

from benchmarks.peers.programs.encoder import onnx_provider
from benchmarks.peers.recipe import Recipe


def backends(base: Recipe, folder: Path) -> list[Recipe]:
    """torch, then ONNX as exported and as the library optimises it. None is quantised."""
    saved, exported = str(folder / "torch"), str(folder / "onnx")
    SentenceTransformer(base.source, device="cpu").save(saved, create_model_card=False)
    if (provider := onnx_provider(base.device)) not in onnxruntime.get_available_providers():
        return [base]
    options = {"provider": provider}
    model = SentenceTransformer(saved, device=base.device, backend="onnx", model_kwargs=options)
    model.save(exported, create_model_card=False)
    # O3 fuses operators and approximates GELU. O4 is the same in fp16, for GPUs alone.
    level = "O3" if base.is_on_cpu or base.precision == "fp32" else "O4"
    export_optimized_onnx_model(model, level, exported)
    files = ["model.onnx", f"model_{level}.onnx"]
    return [base, *(replace(base, source=exported, onnx_file=f"onnx/{file}") for file in files)]


def for_infinity(recipe: Recipe, folder: Path) -> Recipe:
    """A folder with one graph, as Infinity cannot be told which to take."""
    if not recipe.onnx_file:
        return recipe
    source = Path(recipe.source)
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("onnx"))
    shutil.copy(source / recipe.onnx_file, folder / "model.onnx")
    # Its ONNX engine truncates at the number of positions, and not at the model's own limit.
    limit = json.loads((source / "tokenizer_config.json").read_text())["model_max_length"]
    config = json.loads((source / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"max_position_embeddings": limit}))
    return replace(recipe, source=str(folder))
