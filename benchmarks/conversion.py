"""Makes a GGUF file of SmolLM2, as conda's llama.cpp comes without its converter."""

import json
from pathlib import Path

import gguf
import ml_dtypes  # noqa: F401  With it, NumPy can hold the bfloat16 weights.
import numpy as np
from safetensors.numpy import load_file

from batchwell.weights import sources

SOURCE = "HuggingFaceTB/SmolLM2-135M-Instruct"


def write_gguf(path: Path, source: str = SOURCE) -> Path:
    """At fp32, since conda's build uses no instructions for 16-bit numbers, and is slow at them."""
    folder = sources.fetch(source, Path.cwd())
    config = json.loads((folder / "config.json").read_bytes())
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_file_type(gguf.LlamaFileType.ALL_F32)
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads["q_proj"])
    writer.add_head_count_kv(heads["k_proj"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    _add_tokenizer(writer, folder)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, weights in load_file(folder / "model.safetensors").items():
        if count := heads.get(name.split(".")[-2]):
            # transformers rotates a head's two halves against each other, and llama.cpp its pairs.
            halves = weights.reshape(count, 2, -1, weights.shape[1])
            weights = halves.swapaxes(1, 2).reshape(weights.shape)
        writer.add_tensor(str(names.get_name(name, [".weight"])), weights.astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _add_tokenizer(writer: gguf.GGUFWriter, folder: Path) -> None:
    saved = json.loads((folder / "tokenizer.json").read_bytes())
    ids, special = saved["model"]["vocab"], {each["content"] for each in saved["added_tokens"]}
    tokens = sorted(ids, key=ids.get)
    types = gguf.TokenType
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([types.CONTROL if each in special else types.NORMAL for each in tokens])
    writer.add_token_merges(saved["model"]["merges"])
    writer.add_add_bos_token(False)
    config = json.loads((folder / "tokenizer_config.json").read_bytes())
    writer.add_chat_template(config["chat_template"])
