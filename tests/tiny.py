"""Tiny models with random weights, and tokenizers of each style, as the libraries save them."""

import functools
import json

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

_CORPUS = [
    "the ferry leaves at dawn , and nobody came to open the door for us .",
    "How was the food ? It was wonderful : 0 1 2 3 4 query document system user",
]
_SPECIAL = ["<s>", "<pad>", "</s>", "<unk>"]
_SIZES = {"hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 2}
_PLAIN = {"intermediate_size": 32, "max_position_embeddings": 66, "initializer_range": 0.3}
_DECODER = _PLAIN | {"num_key_value_heads": 2, "head_dim": 8}
_BART = {"max_position_embeddings": 66, "decoder_layers": 1, "decoder_attention_heads": 2}
_BART |= {"encoder_ffn_dim": 32, "decoder_ffn_dim": 32, "init_std": 0.3}

# For each architecture, the style of its tokenizer and its config.
ARCHITECTURES = {
    "bert": ("bert", _PLAIN),
    "electra": ("bert", _PLAIN | {"embedding_size": 8}),
    "distilbert": ("roberta", {"hidden_dim": 32, "max_position_embeddings": 66}),
    "roberta": ("roberta", _PLAIN),
    "xlm-roberta": ("roberta", _PLAIN),
    "mpnet": ("roberta", _PLAIN),
    "deberta-v2": ("bert", _PLAIN | {"pooler_hidden_size": 16}),
    "modernbert": ("roberta", _PLAIN | {"cls_token_id": 0, "sep_token_id": 2}),
    "convbert": ("bert", _PLAIN | {"embedding_size": 16}),
    "xlnet": ("xlnet", {"d_head": 8, "d_inner": 32, "initializer_range": 0.3}),
    "gpt2": ("gpt2", {"n_positions": 66, "initializer_range": 0.3}),
    "mpt": ("gpt2", {"max_seq_len": 66}),
    "llama": ("llama", _DECODER),
    "qwen3": ("gpt2", _DECODER),
    "t5": (
        "roberta",
        {"d_ff": 32, "d_kv": 8, "num_decoder_layers": 2, "decoder_start_token_id": 1},
    ),
    "bart": ("roberta", _BART),
}


@functools.cache
def _trained(style, words):
    rust = Tokenizer(models.BPE(unk_token="<unk>", byte_fallback=style == "llama"))
    alphabet = []
    if style == "llama":
        rust.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
        rust.decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=1)])
    else:
        rust.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        rust.decoder, alphabet = decoders.ByteLevel(), pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        special_tokens=_SPECIAL, initial_alphabet=alphabet, show_progress=False
    )
    rust.train_from_iterator([*_CORPUS, *words], trainer)
    single, pair = {
        "bert": ("<s> $A </s>", "<s> $A </s> $B:1 </s>:1"),
        "roberta": ("<s> $A </s>", "<s> $A </s> </s> $B </s>"),
        "xlnet": ("$A </s> <s>:2", "$A </s> $B:1 </s>:1 <s>:2"),
        "llama": ("<s> $A", "<s> $A <s> $B"),
        "gpt2": ("$A", "$A $B"),
    }[style]
    rust.post_processor = processors.TemplateProcessing(single, pair, [("<s>", 0), ("</s>", 2)])
    saved = json.loads(rust.to_str())
    if style == "llama":
        vocabulary = saved["model"]["vocab"]
        vocabulary |= {f"<0x{byte:02X}>": len(vocabulary) + byte for byte in range(256)}
    return json.dumps(saved)


def tokenizer(style, words=(), **options):
    """`words` are more texts to learn its tokens from."""
    names = ["input_ids", *["token_type_ids"] * (style in ("bert", "xlnet")), "attention_mask"]
    special = dict(zip(("bos_token", "pad_token", "eos_token", "unk_token"), _SPECIAL, strict=True))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(_trained(style, words)),
        model_input_names=names,
        **special | options,
    )


def save(folder, architecture, loader="AutoModel", change=None, tokens=None, style=None, **config):
    """`change` may alter the model and sees its tokenizer. `tokens` are the tokenizer's options."""
    usual, own = ARCHITECTURES[architecture]
    made = tokenizer(style or usual, **tokens or {})
    ids = {"vocab_size": len(made), "bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(architecture, **_SIZES | ids | own | config)
    model = getattr(transformers, loader).from_config(config).eval()
    if change:
        with torch.no_grad():
            change(model, made)
    for part in (model, made):
        part.save_pretrained(folder)
    return str(folder)


def save_vision(folder, architecture, loader="AutoModel"):
    """A model of images. CLIP and SigLIP also have a text tower, and a tokenizer."""
    sizes = _SIZES | {"intermediate_size": 32}
    config = sizes | {"image_size": 16, "patch_size": 8}
    if architecture in ("clip", "siglip"):
        made = tokenizer("roberta", model_max_length=24)
        made.save_pretrained(folder)
        ids = {"vocab_size": len(made), "bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2}
        text = sizes | ids | {"max_position_embeddings": 24}
        config = {"vision_config": config, "text_config": text}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(architecture, **config)
    getattr(transformers, loader).from_config(config).save_pretrained(folder)
    transformers.ViTImageProcessorPil(size={"height": 16, "width": 16}).save_pretrained(folder)
    return str(folder)
