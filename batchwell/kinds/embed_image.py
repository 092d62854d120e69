"""kind = "embed-image": an image in, a float32 vector out. CLIP and SigLIP also take text."""

import re
from typing import Any

import msgspec
import torch
from torch import Tensor

from batchwell.data import batches
from batchwell.data.pictures import COMMON
from batchwell.errors import InputError, ModelLoadError
from batchwell.kinds.accel import transfers
from batchwell.kinds.autotune import precision
from batchwell.kinds.hf import pretrained
from batchwell.kinds.hf.pretrained import PROBES, Tokens
from batchwell.kinds.images import ImageModel

# An image's path, URL or base64. As a text, it would get a vector that says nothing of the image.
_STANDS_FOR_IMAGE = re.compile(
    r"^(data:image/|/9j/|iVBORw0KGg|R0lGOD|UklGR)"
    rf"|(?i:{'|'.join(map(re.escape, COMMON))})(\?\S{{,2000}})?$"
)


class ImageEmbedParams(msgspec.Struct, frozen=True):
    normalize: bool | None = None


class ImageEmbedder(ImageModel[ImageEmbedParams]):
    """A prepared row is an image's pixels, or a text's `Tokens`."""

    Params = ImageEmbedParams

    def load(self, device: str) -> None:
        (folder,), self._device = self.fetch(), torch.device(device)
        model = pretrained.model("AutoModel", folder, self.settings, unused="pooler", drops=True)
        self._takes_text, self._type = hasattr(model, "get_text_features"), model.config.model_type
        if self._type == "siglip2" or not (
            self._takes_text or "pixel_values" in model.main_input_name
        ):
            raise ModelLoadError(f"Embedding images with a {self._type} model is not supported.")
        if self._takes_text:
            self._tokenizer = pretrained.Tokenizer(folder, self.settings, model.text_model)
        texts = list(map(self._tokens, PROBES[1:])) if self._takes_text else []
        self._start(folder, model, precision.VECTORS, texts)

    def prepare(self, batch: Any, **params: Any) -> list[Any]:
        is_text = isinstance(batch, dict) and batch.keys() == {"text"}
        return super().prepare(list(batches.rows(batch)) if is_text else batch)

    def cost(self, row: Any) -> int:
        return len(row) if isinstance(row, Tokens) else super().cost(row)

    def is_truncated(self, row: Any) -> bool:
        return isinstance(row, Tokens) and row.is_truncated

    def predict(self, batch: list[Any], **params: Any) -> Any:
        vectors = self._finite_outputs(batch or self.prepare([self.example]))[: len(batch)]
        normalize = self.params(params).normalize
        if self._takes_text if normalize is None else normalize:
            vectors = torch.nn.functional.normalize(vectors, dim=-1)
        return vectors.numpy()

    def outputs(self, model: Any, batch: list[Any]) -> Tensor:
        texts = [at for at, row in enumerate(batch) if isinstance(row, Tokens)]
        images = [at for at, row in enumerate(batch) if not isinstance(row, Tokens)]
        with transfers.running(self._device):
            parts = [
                transfers.fetch(embed(model, [batch[at] for at in places]))
                for embed, places in ((self._of_texts, texts), (self._of_images, images))
                if places
            ]
        return torch.cat(parts)[torch.tensor(texts + images).argsort()]

    def _prepare_row(self, row: Any) -> Any:
        is_named = isinstance(row, dict) and row.keys() == {"text"}
        if not (is_named or isinstance(row, str)):
            return super()._prepare_row(row)
        advice = 'Send the file\'s bytes, which in JSON are {"b64": "..."}'
        if not self._takes_text:
            raise InputError(f"a {self._type} model embeds images, and no text. {advice}.")
        if not is_named and _STANDS_FOR_IMAGE.search(row):
            raise InputError(
                f"the text looks like an image's name or base64. {advice}. "
                'To embed it as a text, send {"text": "..."}, or give --column text=COLUMN.'
            )
        return self._tokens(pretrained.text(row["text"] if is_named else row))

    def _tokens(self, text: str) -> Tokens:
        (tokens,) = self._tokenizer.encode([text])
        if self._type == "siglip":  # It was trained on padded texts, and pools the last position.
            tokens += [self._tokenizer.padding] * (self._tokenizer.limit - len(tokens))
        return tokens

    def _of_texts(self, model: Any, rows: list[Tokens]) -> Tensor:
        ids, mask = pretrained.pad(rows, self._tokenizer.padding, model.device)
        return model.get_text_features(input_ids=ids, attention_mask=mask).pooler_output

    def _of_images(self, model: Any, rows: list[Any]) -> Tensor:
        embed = model.get_image_features if self._takes_text else model
        found = embed(pixel_values=self._pixel_values(model, rows))
        if (pooled := found.get("pooler_output")) is not None:
            return pooled.flatten(1)
        if self._type not in ("vit", "deit"):
            raise ModelLoadError(f"A {self._type} model gives no one vector for an image.")
        return found.last_hidden_state[:, 0]  # What a classifier, which saves no pooler, reads.
