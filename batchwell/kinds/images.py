"""kind = "classify-image", and what it shares with "embed-image": encoded images in."""

import io
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

from batchwell.kinds.accel import convolutions, linears, transfers
from batchwell.kinds.autotune import finite, precision
from batchwell.kinds.autotune.precision import Tolerance
from batchwell.kinds.autotune.tuning import STOCK, Trial, Tuned
from batchwell.kinds.hf import labels, pretrained
from batchwell.kinds.hf.labels import LabelParams
from batchwell.kinds.kind import P, extra

Image = extra("PIL.Image", "images")
decode = extra("batchwell.kinds.pictures.decoding", "images").decode

# How many tokens of a micro-batch's budget an image counts as.
_COST = 128


class ImageModel(Tuned[P]):
    def outputs(self, model: Any, batch: list[Any]) -> Tensor:
        """The outputs of one form of the model, for prepared rows."""
        raise NotImplementedError

    def prepare(self, batch: Any, **params: Any) -> list[Any]:
        return list(self._decoders.map(self._prepare_row, pretrained.rows_of(batch, "images")))

    def cost(self, row: Any) -> int:
        return _COST

    def _prepare_row(self, row: Any) -> Any:
        return self._pixels(decode(row))

    def _finite_outputs(self, batch: list[Any]) -> Tensor:
        def run(model: Any, rows: list[Any]) -> Tensor:
            return finite.checked(self.outputs(model, rows))

        return torch.cat(self._finite_parts(run, self._model, batch))

    def _start(
        self, folder: Path, model: Any, tolerance: Tolerance, more_probes: Sequence[Any] = ()
    ) -> None:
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
        patterns = [pattern.convert("RGB") for pattern in patterns]
        self._leave_scaling_to_the_device(patterns[1])
        probes = list(map(self._pixels, patterns))

        def work(runner: Any, tokens: int) -> None:
            self.outputs(runner, probes[:1] * (tokens // _COST))

        probe = partial(self.outputs, batch=[*probes, *more_probes])
        on_host = partial(precision.copy_at, model, "fp32", precision.HOST)
        trial = Trial(partial(self._runtimes, model), probe, tolerance, work, on_host)
        self._model = self._tune(model, trial)
        self.overlaps = not self.settings.trust_remote_code

    def _runtimes(self, model: Any, name: str) -> dict[str, Any]:
        def build(*changes: Callable[[Any], Any]) -> Any:
            copy = precision.copy_at(model, name, self._device)
            for change in changes:
                change(copy)
            return copy.to(memory_format=torch.channels_last)

        found = {}
        if any(isinstance(module, torch.nn.BatchNorm2d) for module in model.modules()):
            if self._device.type == "cpu":
                found["onednn"] = partial(build, convolutions.fold_norms, convolutions.for_onednn)
            found["folded"] = partial(build, convolutions.fold_norms)
        elif self._device.type == "cpu":
            found["onednn"] = partial(build, linears.for_onednn)
        return found | {STOCK: partial(build)}

    def _leave_scaling_to_the_device(self, image: Any) -> None:
        """Normalize on the device if the pixels match. Threads then do less, and copy uint8."""
        self._options: dict[str, bool] = {}
        self._scaling: Tensor | None = None
        processor, expected = self._processor, self._pixels(image)
        with suppress(AttributeError, TypeError, ValueError):
            mean, spread = (
                np.reshape(each, (-1, 1, 1)) for each in (processor.image_mean, processor.image_std)
            )
            scale, shift = processor.rescale_factor / spread, -mean / spread
            self._options = {"do_rescale": False, "do_normalize": False}
            if np.allclose(self._pixels(image) * scale + shift, expected, atol=1e-5):
                self._scaling = torch.tensor(np.stack([scale, shift])).float().to(self._device)
                return
        self._options = {}

    def _pixels(self, image: Any) -> Any:
        return self._processor(image, return_tensors="np", **self._options)["pixel_values"][0]

    def _pixel_values(self, model: Any, batch: list[Any]) -> Tensor:
        pixels = transfers.send(np.stack(batch), self._device)
        if self._scaling is not None:
            pixels = pixels * self._scaling[0] + self._scaling[1]
        return pixels.to(model.device, model.dtype, memory_format=torch.channels_last)


class ImageClassifier(ImageModel[LabelParams]):
    Params = LabelParams

    def load(self, device: str) -> None:
        (folder,), self._device = self.fetch(), torch.device(device)
        model = pretrained.model("AutoModelForImageClassification", folder, self.settings)
        self._start(folder, model, precision.LOGITS)

    def predict(self, batch: list[Any], **params: Any) -> Any:
        scores = labels.scores(self._finite_outputs(batch), self._config)
        return labels.best(scores, self._config.id2label, self.params(params).top_k)

    def outputs(self, model: Any, batch: list[Any]) -> Tensor:
        with transfers.running(self._device):
            return transfers.fetch(model(pixel_values=self._pixel_values(model, batch)).logits)
