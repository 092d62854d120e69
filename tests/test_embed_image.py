"""kind = "embed-image", on tiny models, against transformers."""

import base64
import io

import numpy as np
import pytest
import tiny
import torch
import transformers
from loaded import Loaded
from PIL import Image

from batchwell import InputError, ModelLoadError

_PIXELS = np.random.default_rng(0).integers(0, 256, (3, 20, 30, 3), np.uint8)
PHOTOS = list(map(Image.fromarray, _PIXELS))
TEXTS = ["the ferry", "", "nobody came to open the door for us . " * 9]


def encoded(image):
    image.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


FILES = list(map(encoded, PHOTOS))


def pixels(folder):
    return transformers.AutoImageProcessor.from_pretrained(folder, backend="pil")(
        PHOTOS, return_tensors="pt"
    )


def assert_close(found, expected):
    assert found.dtype == np.float32
    np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    folder = tiny.save_vision(tmp_path_factory.mktemp("clip"), "clip")
    return Loaded("embed-image", folder, precision="fp32")


@pytest.mark.parametrize("architecture", ["dinov2", "vit"])
def test_vectors_agree_with_the_pipeline(tmp_path, architecture):
    folder = tiny.save_vision(tmp_path, architecture)
    ours = Loaded("embed-image", folder, precision="fp32")
    expected = np.vstack(
        transformers.pipeline("image-feature-extraction", folder)(PHOTOS, pool=True)
    )
    assert ours.model.choice.runtime == "onednn"
    assert_close(ours(FILES), expected)
    assert_close(ours(FILES, normalize=True), expected / np.linalg.norm(expected, axis=1)[:, None])
    assert ours([]).shape == (0, 16)
    with pytest.raises(InputError, match=f"a {architecture} model embeds images, and no text"):
        ours(["a cat"])


@torch.inference_mode()
def test_a_classifiers_vector_is_what_its_head_reads_and_not_a_random_poolers(tmp_path):
    folder = tiny.save_vision(tmp_path, "vit", "AutoModelForImageClassification")
    theirs = transformers.AutoModelForImageClassification.from_pretrained(folder)
    found = Loaded("embed-image", folder, precision="fp32")(FILES)
    assert_close(found, theirs.vit(**pixels(folder)).last_hidden_state[:, 0])


@pytest.mark.parametrize("architecture", ["clip", "siglip"])
def test_texts_and_images_share_a_space_and_a_micro_batch(tmp_path, architecture):
    folder = tiny.save_vision(tmp_path, architecture)
    padding = "max_length" if architecture == "siglip" else True
    ids = transformers.AutoTokenizer.from_pretrained(folder)(
        TEXTS, padding=padding, truncation=True, return_tensors="pt"
    )["input_ids"]
    with torch.inference_mode():
        theirs = transformers.AutoModel.from_pretrained(folder)(input_ids=ids, **pixels(folder))
    order = [3, 0, 1, 4, 5, 2]
    rows = [[*TEXTS, *FILES][at] for at in order]
    expected = torch.cat([theirs.text_embeds, theirs.image_embeds])[order]
    ours = Loaded("embed-image", folder, precision="fp32")
    assert ours.model.choice.runtime == "onednn"
    assert_close(ours(rows), expected)
    assert_close(ours.alone(rows), expected)
    assert ours.model.truncated(ours.model.prepare(rows, {})[0]) == [5]


@pytest.mark.parametrize(
    "text",
    [
        "photos/My cat.JPG",
        "https://example.com/cat.png?size=2",
        base64.b64encode(FILES[0]).decode(),
        "data:image/png;base64,AAAA",
    ],
    ids=["path", "url", "base64", "data-url"],
)
def test_a_text_that_stands_for_an_image_is_embedded_only_if_it_is_named_a_text(clip, text):
    with pytest.raises(InputError, match="looks like an image's name or base64"):
        clip([text])
    assert_close(clip([{"text": text}]), clip({"text": [text]}))


def test_other_rows(clip):
    assert_close(clip([{"bytes": FILES[0]}, {"text": "us"}]), clip([FILES[0], "us"]))
    with pytest.raises(InputError, match="not an image"):
        clip([b"the ferry"])


@pytest.mark.parametrize("architecture", ["bert", "vit_mae"])
def test_a_model_with_no_vector_for_an_image_does_not_load(tmp_path, architecture):
    folder = (tiny.save if architecture == "bert" else tiny.save_vision)(tmp_path, architecture)
    with pytest.raises(ModelLoadError, match=f"(?i){architecture}"):
        Loaded("embed-image", folder, precision="fp32")
