"""Loads transformers' models and tokenizers, strictly, in a form that threads can share."""

from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from tokenizers import normalizers
from torch import Tensor

from batchwell.config.settings import ModelSettings
from batchwell.data.text_limit import TextLimit
from batchwell.errors import InputError, ModelLoadError
from batchwell.kinds.accel import transfers
from batchwell.weights import detection

PROBES = [
    "",
    "ok",
    "Where is the nearest station, and when does the last train leave?",
    "Invoice 2024-0117: 3 x 49.90 EUR, due 31/12 (ref. #A7-QZ)",
    "Straße, café, 東京, привет 🙂",
    "def mean(values): return sum(values) / len(values)",
    "The committee met again on Tuesday. After a long debate, it put off the vote. " * 6,
]

# The names that configs give their number of positions.
_POSITIONS = ("max_position_embeddings", "max_seq_len", "max_encoder_position_embeddings")
NO_LIMIT = 2**20
# The long probe's tokens, and a bound on its tokens times the model's weights, to keep it quick.
_LONG_PROBE_TOKENS, _LONG_PROBE_WORK = (512, 4096), 2**38


class Tokens(list[int]):
    is_truncated = False
    types: Sequence[int] = ()
    """Token type ids: for a pair, which of the two texts each token belongs to."""

    @classmethod
    def of(cls, ids: Sequence[int]) -> "Tokens":
        tokens = cls(ids)
        tokens.types = [0] * len(ids)
        return tokens

    def cut(self, length: int) -> "Tokens":
        """At most that many. The last is kept, as it is usually a special token."""
        if len(self) <= length:
            return self
        tokens = Tokens.of([*self[: length - 1], self[-1]])
        tokens.is_truncated = True
        return tokens


def config(folder: Path, settings: ModelSettings) -> Any:
    transformers.logging.disable_progress_bar()
    if not (folder / "config.json").exists():
        raise ModelLoadError(f"{folder} holds no model: it has no config.json.")
    try:
        return transformers.AutoConfig.from_pretrained(
            folder, trust_remote_code=settings.trust_remote_code
        )
    except ValueError as error:
        if "custom code" not in str(error):
            raise
        raise ModelLoadError(
            "The model needs its repository's own code. If you have read that, "
            "set trust_remote_code = true."
        ) from None


def model(
    loader: str, folder: Path, settings: ModelSettings, unused: str = "\0", drops: bool = False
) -> Any:
    """Load a model at fp32. Only weights with `unused` in their names may be missing.

    With `drops`, the module of that name is then None.
    """
    transfers.configure_cudnn()
    if (folder / "adapter_config.json").exists() and not transformers.utils.is_peft_available():
        raise ModelLoadError(
            "It has an adapter, which transformers ignores unless peft is installed."
        )
    try:
        loaded, found = getattr(transformers, loader).from_pretrained(
            folder,
            config=config(folder, settings),
            dtype=torch.float32,
            output_loading_info=True,
            trust_remote_code=settings.trust_remote_code,
        )
    except ValueError as error:
        if "Unrecognized configuration class" not in str(error):
            raise
        what = detection.fit_of(folder).what
        raise ModelLoadError(
            f'It is {what}, which kind "{settings.kind}" cannot run. {_advice(folder, settings)}'
        ) from None
    # transformers fills missing weights with random numbers.
    if missing := sorted(key for key in found["missing_keys"] if unused not in key):
        raise ModelLoadError(
            f"The model's files lack {len(missing)} weights, as {missing[0]}. "
            + _advice(folder, settings)
        )
    if drops and found["missing_keys"]:
        setattr(loaded, unused, None)
    # Weights may be memory-mapped, and would change if a new version overwrote the file.
    for weights in chain(loaded.parameters(), loaded.buffers()):
        weights.data = weights.data.clone()
    return loaded.eval()


def _advice(folder: Path, settings: ModelSettings) -> str:
    fit = detection.fit_of(folder)
    if settings.kind in fit.meant:
        return "Check its files, or serve it with a Predictor of your own."
    return fit.advice


def activation(name: str) -> torch.nn.Module:
    """The layer that a sentence-transformers config names, such as "torch.nn.Tanh"."""
    if not name.startswith("torch.nn."):
        raise ModelLoadError(f"The model's activation {name} is not supported.")
    return getattr(torch.nn, name.rpartition(".")[2])()


def positions(model: Any, wanted: int | None = None) -> int:
    """How many tokens it takes. Only a table of positions overrules `wanted`."""
    stated = max(0, *(getattr(model.config, name, None) or 0 for name in _POSITIONS))
    for name, table in model.named_modules():
        is_table = name.endswith(("position_embeddings", "wpe")) and hasattr(table, "padding_idx")
        if is_table and len(table.weight) == stated:
            # RoBERTa's family numbers its positions from after the padding id.
            first = 0 if table.padding_idx is None else table.padding_idx + 1
            return min(stated - first, wanted or stated)
    return wanted or stated or NO_LIMIT


def long_probe(model: Any, tokenizer: "Tokenizer") -> Tokens:
    length = int(np.clip(_LONG_PROBE_WORK // model.num_parameters(), *_LONG_PROBE_TOKENS))
    (tokens,) = tokenizer.encode([" ".join(PROBES) * (length // 100)])
    return tokens.cut(min(length, positions(model, tokenizer.limit)))


class Tokenizer:
    def __init__(
        self, folder: Path, settings: ModelSettings, model: Any, limit: int | None = None
    ) -> None:
        self.wrapper = wrapper = transformers.AutoTokenizer.from_pretrained(
            folder, trust_remote_code=settings.trust_remote_code
        )
        if len(wrapper) <= len(wrapper.all_special_ids):  # transformers makes up an empty one.
            raise ModelLoadError(f"{folder} lacks its tokenizer's files.")
        self.limit: int = positions(model, limit or min(wrapper.model_max_length, positions(model)))
        self.padding: int = wrapper.pad_token_id or 0
        self._strategy: str | None = "longest_first"
        # Called directly, since the wrapper resets its settings at each call, and threads clash.
        self._rust: Any = getattr(wrapper, "backend_tokenizer", None)
        if self._rust:
            self._rust.no_padding()
            self._rust.enable_truncation(self.limit, direction=wrapper.truncation_side)

    def stop_truncating(self) -> None:
        self._strategy = None
        if self._rust:
            self._rust.no_truncation()

    def truncate_only_first(self) -> None:
        """A pair's second text is then kept whole, so it must leave room for the first."""
        self._strategy = "only_first"
        if self._rust:
            side = self.wrapper.truncation_side
            self._rust.enable_truncation(self.limit, strategy=self._strategy, direction=side)

    def use_lower_case(self) -> None:
        if not self._rust:
            raise ModelLoadError("do_lower_case is not supported with a tokenizer in Python.")
        steps = [normalizers.Lowercase(), self._rust.normalizer]
        self._rust.normalizer = normalizers.Sequence([step for step in steps if step])

    def encode(
        self, rows: Sequence[Any], are_words: bool = False, add_special: bool = True
    ) -> list[Tokens]:
        """Each row is a text, a pair of texts, or with `are_words` a list of words."""
        if self._rust is None:
            return [self._encode_in_python(row, are_words, add_special) for row in rows]
        is_long = [type(row) is tuple and min(map(len, row)) > 4 * self.limit for row in rows]
        usual = [row for row, long in zip(rows, is_long, strict=True) if not long]
        found = iter(self._rust.encode_batch_fast(usual, are_words, add_special))
        return [
            _tokens(self._encode_long_pair(row) if long else next(found))
            for row, long in zip(rows, is_long, strict=True)
        ]

    def encode_pairs(self, firsts: list[str], seconds: list[str]) -> list[list[Tokens]]:
        """Each first text paired with every second one. A text is tokenized only once."""
        if self._rust is None:
            return [self.encode([(first, second) for second in seconds]) for first in firsts]
        starts, ends = (
            self._rust.encode_batch_fast(texts, add_special_tokens=False)
            for texts in (firsts, seconds)
        )
        for start in starts:  # Drops the pieces that were cut off, which each pair would copy.
            start.truncate(self.limit - 1, direction=self.wrapper.truncation_side)
        return [[_tokens(self._rust.post_process(start, end)) for end in ends] for start in starts]

    def whole(self, text: str) -> list[int]:
        """All of a text's ids, however many, with no special ones added."""
        if self._rust is None:
            return self.wrapper.encode(text, add_special_tokens=False)
        kept = self._rust.encode(text, add_special_tokens=False)
        pieces = [kept, *kept.overflowing][:: -1 if self.wrapper.truncation_side == "left" else 1]
        return [id for piece in pieces for id in piece.ids]

    def text_limit(
        self, tokens: int, before: str = "", after: str = "", add_special: bool = True
    ) -> TextLimit:
        """For a text that is encoded between those two, and may then have so many tokens."""
        if self._rust is None:
            raise InputError("its tokenizer is in Python, and cannot be sent to a caller.")
        return TextLimit(
            tokenizer=self._rust.to_str(),
            tokens=tokens - add_special * self._rust.num_special_tokens_to_add(False),
            before=before,
            after=after,
            spells_special=self._rust.encode_special_tokens,
        )

    def _encode_long_pair(self, pair: tuple[str, str]) -> Any:
        """Given both texts, `tokenizers` pairs each piece that it cuts from one with every piece of
        the other, in quadratic time. Cutting an encoding again drops its earlier pieces.
        """
        first, second = self._rust.encode_batch_fast(pair, add_special_tokens=False)
        lengths = [len(each) + sum(map(len, each.overflowing)) for each in (first, second)]
        if lengths[0] > lengths[1] >= self.limit:  # The longer text gets the odd token.
            second.truncate(self.limit - 1, direction=self.wrapper.truncation_side)
        return self._rust.post_process(first, second)

    def _encode_in_python(self, row: Any, are_words: bool, add_special: bool) -> Tokens:
        found = self.wrapper(
            *(row if isinstance(row, tuple) else (row,)),
            truncation=self._strategy or False,
            max_length=self.limit if self._strategy else None,
            is_split_into_words=are_words,
            add_special_tokens=add_special,
            return_token_type_ids=True,
        )
        tokens = Tokens(found["input_ids"])
        tokens.types = found["token_type_ids"]
        tokens.is_truncated = bool(self._strategy) and len(tokens) == self.limit
        return tokens


def _tokens(encoding: Any) -> Tokens:
    tokens = Tokens(encoding.ids)
    tokens.is_truncated, tokens.types = bool(encoding.overflowing), encoding.type_ids
    return tokens


def pad(
    rows: Sequence[Sequence[int]], filler: int, device: torch.device, left: bool = False
) -> tuple[Tensor, Tensor]:
    """The rows as one padded tensor, and its attention mask."""
    lengths = np.array([len(row) for row in rows])
    places = np.arange(lengths.max())
    is_token = (places[::-1] if left else places) < lengths[:, None]
    padded = np.full(is_token.shape, filler)
    padded[is_token] = np.concatenate(rows)
    return transfers.send(padded, device), transfers.send(is_token, device)


def rows_of(batch: Any, what: str) -> list[Any]:
    if isinstance(batch, dict):
        raise InputError(f"it takes a list of {what}, not a dict. Send one of the columns.")
    return batch.tolist() if isinstance(batch, np.ndarray) else batch


def text(row: Any) -> str:
    if not isinstance(row, str):
        raise InputError(f"it takes text, not {type(row).__name__}.")
    return row
