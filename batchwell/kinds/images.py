"""kind = "classify-image": an encoded image in, a label and its score out."""

import io
import os
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

from batchwell.errors import InputError
from batchwell.kinds import labels, precision, pretrained
from batchwell.kinds.kind import Kind, extra
from batchwell.kinds.labels import LabelParams

Image, ImageOps = extra("PIL.Image", "images"), extra("PIL.ImageOps", "images")

MAX_PIXELS = 2**26
MAX_ASPECT = 100

# Pillow would hand some others, such as EPS, to an outside program.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "AVIF")
# In the tokens of the default budget: 8 images at a time on a CPU, and 128 on a GPU.
_COST = 128


class ImageClassifier(Kind[LabelParams]):
    Params = LabelParams

    def load(self, device: str) -> None:
        (folder,), self._device = self.fetch(), torch.device(device)
        model = pretrained.model("AutoModelForImageClassification", folder, self.settings)
        self._config, self._decoders = model.config, ThreadPoolExecutor(os.cpu_count())
        self._processor = transformers.AutoImageProcessor.from_pretrained(
            folder, backend="pil", trust_remote_code=self.settings.trust_remote_code
        )
        patterns = [
            Image.linear_gradient("L"),
            Image.effect_mandelbrot((256, 256), (-2, -1, 1, 1), 50),
        ]
        patterns[0].save(example := io.BytesIO(), "PNG")
        self.example = example.getvalue()
        probes = [self._pixels(pattern.convert("RGB")) for pattern in patterns]
        self.precision, (self._model,) = precision.settle(
            self.settings,
            [model.to(self._device, memory_format=torch.channels_last)],
            self._device,
            lambda trial: self._logits(trial, probes),
            labels.agree,
        )

    def prepare(self, batch: Any, **params: Any) -> list[Any]:
        rows = pretrained.rows_of(batch, "images")
        return list(self._decoders.map(lambda row: self._pixels(decode(row)), rows))

    def cost(self, row: Any) -> int:
        return _COST

    def predict(self, batch: list[Any], **params: Any) -> Any:
        scores = labels.scores(self._logits(self._model, batch), self._config)
        return labels.best(scores, self._config, self.params(params).top_k)

    def _pixels(self, image: Any) -> Any:
        return self._processor(image, return_tensors="np")["pixel_values"][0]

    @torch.inference_mode()
    def _logits(self, model: Any, batch: list[Any]) -> Tensor:
        pixels = torch.from_numpy(np.stack(batch))
        pixels = pixels.to(self._device, model.dtype, memory_format=torch.channels_last)
        return model(pixel_values=pixels).logits.float().cpu()


def decode(row: Any) -> Any:
    """Upright and in RGB, with whatever is transparent on white."""
    data = row.get("bytes") if isinstance(row, dict) else row  # As the hub's data sets have them.
    if not isinstance(data, bytes):
        raise InputError(f"it takes an image file's bytes, not {type(row).__name__}.")
    try:
        Image.init()
        image = Image.open(
            io.BytesIO(data), formats=[name for name in _FORMATS if name in Image.OPEN]
        )
        _require_small(*image.size)
        image = ImageOps.exif_transpose(image)
        if image.mode.startswith("I"):  # Pillow would clip 16 bits to 8, and not scale them.
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        if image.has_transparency_data:
            image = Image.alpha_composite(
                Image.new("RGBA", image.size, "white"), image.convert("RGBA")
            )
        return image.convert("RGB")
    except InputError:
        raise
    except Image.UnidentifiedImageError:
        raise InputError(f"it is not an image in any of {', '.join(_FORMATS)}.") from None
    except Exception as error:  # Each decoder has errors of its own.
        raise InputError(f"the image is damaged or too large: {error}") from None


def _require_small(width: int, height: int) -> None:
    # A sliver is enlarged until its short side fits the model.
    if width * height > MAX_PIXELS or max(width, height) > MAX_ASPECT * min(width, height):
        raise InputError(
            f"the image is {width} x {height}. The limits are {MAX_PIXELS:,} pixels, "
            f"and sides of {MAX_ASPECT} to 1."
        )
