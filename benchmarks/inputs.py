"""Texts, images and models to measure with. What cannot be fetched is made up."""

import io
import json
import random
import string
import sys
from itertools import islice, product
from pathlib import Path
from typing import Any

import torch
import transformers
from PIL import Image
from sklearn.datasets import load_sample_images
from tokenizers.pre_tokenizers import ByteLevel

from batchwell import ModelLoadError
from batchwell.config.settings import DEFAULT_SOURCE
from batchwell.weights import sources

RESNET = "microsoft/resnet-50"
MINILM: dict[str, Any] = {"hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": 6}

_WORDS = [a + b for a in string.ascii_lowercase for b in string.ascii_lowercase]
_CHAT_TOKENS = 49152


def texts(path: Path | None) -> list[str]:
    if path:
        return [json.loads(line)["text"] for line in path.read_bytes().splitlines() if line.strip()]
    chance = random.Random(0)
    lengths = (1 + min(int(chance.lognormvariate(2.9, 0.8)), 250) for _ in range(5000))
    return [" ".join(chance.choices(_WORDS, k=length)) for length in lengths]


def jpegs(count: int) -> list[bytes]:
    """Crops of scikit-learn's two sample photos."""
    chance, photos, made = random.Random(0), load_sample_images().images, []
    for number in range(count):
        top, left = chance.randrange(150), chance.randrange(250)
        crop = photos[number % 2][top : top + 270, left : left + 380]
        Image.fromarray(crop).save(file := io.BytesIO(), "JPEG")
        made.append(file.getvalue())
    return made


def encoder(folder: Path) -> str:
    """all-MiniLM-L6-v2, or its shapes."""
    if _is_at_hand(DEFAULT_SOURCE):
        return DEFAULT_SOURCE
    return random_model(folder / "encoder", "bert", **MINILM)


def random_model(
    folder: Path, architecture: str, loader: str = "AutoModel", limit: int = 256, **shapes: Any
) -> str:
    """A text model with random weights, which takes `limit` tokens."""
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *_WORDS, *string.printable[:94]]
    vocabulary += [f"##{piece}" for piece in vocabulary[5:]]
    ids = {token: id for id, token in enumerate(vocabulary)}
    transformers.BertTokenizer(ids, model_max_length=limit).save_pretrained(folder)
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(architecture, **shapes)
    getattr(transformers, loader).from_config(config).save_pretrained(folder)
    return str(folder)


def random_chat_model(folder: Path, **shapes: Any) -> str:
    """A Llama at bf16 with random weights, and a vocabulary as large as SmolLM2's."""
    letters = string.ascii_lowercase
    vocabulary = ["<end>", *sorted(ByteLevel.alphabet()), *_WORDS]
    longer = (word for size in (3, 4) for word in product(letters, repeat=size))
    vocabulary += map("".join, islice(longer, _CHAT_TOKENS - len(vocabulary)))
    transformers.GPT2Tokenizer(
        {token: id for id, token in enumerate(vocabulary)},
        [(word[0], word[1]) for word in _WORDS],
        **dict.fromkeys(("bos_token", "eos_token", "pad_token", "unk_token"), "<end>"),
        chat_template="{% for turn in messages %}{{ turn.content }}<end>{% endfor %}>",
    ).save_pretrained(folder)
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=_CHAT_TOKENS, bos_token_id=0, eos_token_id=0, **shapes
    )
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)
    return str(folder)


def resnet(folder: Path) -> str:
    """ResNet-50, or its shapes."""
    if _is_at_hand(RESNET):
        return RESNET
    return random_resnet(folder / "resnet", num_labels=1000)


def random_resnet(folder: Path, **shapes: Any) -> str:
    model = transformers.ResNetForImageClassification(transformers.ResNetConfig(**shapes))
    model.save_pretrained(folder)
    transformers.ConvNextImageProcessorPil(size={"shortest_edge": 224}).save_pretrained(folder)
    return str(folder)


def _is_at_hand(source: str) -> bool:
    try:
        sources.fetch(source, Path())
    except ModelLoadError:
        print(f"{source} cannot be fetched, so its weights are random.", file=sys.stderr)
        torch.manual_seed(0)
        return False
    return True
