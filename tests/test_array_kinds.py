"""classify-image, torch and onnx, against their libraries."""

import io
import sys

import msgspec
import numpy as np
import pytest
import torch
import transformers
from loaded import Loaded, assert_same_labels
from PIL import Image
from sklearn.datasets import load_sample_images

from batchwell import InputError, ModelLoadError
from batchwell.kinds import images, kind
from batchwell.testing import InProcess

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")

X = np.arange(20, dtype=np.float32).reshape(5, 4)
IDS = np.array([0, 1, 2, 1, 0])


def encoded(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def test_image_labels_agree_with_the_pipeline():
    name, photos = "microsoft/resnet-50", list(map(Image.fromarray, load_sample_images().images))
    ours, theirs = (
        Loaded("classify-image", name, precision="fp32"),
        transformers.pipeline("image-classification", name),
    )
    rows, expected = list(map(encoded, photos)), theirs(photos, top_k=3)
    assert_same_labels(ours(rows), [each[0] for each in expected])
    assert_same_labels(ours.alone(rows, top_k=3)[1], expected[1])


def test_an_image_is_decoded_upright_and_in_rgb():
    photo = Image.fromarray(load_sample_images().images[0])
    exif, grey = Image.Exif(), photo.convert("L")
    exif[0x0112] = 6
    forms = [
        (encoded(photo.rotate(90, expand=True), exif=exif), photo),
        (encoded(photo.convert("CMYK"), "TIFF"), photo),
        (encoded(photo.convert("RGBA")), photo),
        (encoded(grey), grey),
        (encoded(Image.fromarray(np.asarray(grey).astype(np.uint16) * 257)), grey),
        (encoded(Image.new("RGBA", (4, 4))), Image.new("RGB", (4, 4), "white")),
    ]
    for data, expected in forms:
        np.testing.assert_array_equal(images.decode(data), expected.convert("RGB"))


def test_a_bad_image_is_its_rows_own_error():
    whole = encoded(Image.effect_noise((64, 64), 50), "JPEG")
    for row, cause in [
        (whole[:900], "damaged"),
        (b"%!PS-Adobe-3.0", "not an image"),
        ("cat.jpg", "bytes, not str"),
        (encoded(Image.new("1", (9000, 9000))), "9000 x 9000"),
        (encoded(Image.new("1", (1, 9000))), "100 to 1"),
    ]:
        with pytest.raises(InputError, match=cause):
            images.decode(row)


def test_a_missing_extra_is_named_with_its_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(ModelLoadError, match=r"onnxruntime.*pip install '\.\[onnx\]'"):
        kind.extra("onnxruntime", "onnx")


class TwoHeads(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.table = torch.nn.Linear(4, 3), torch.nn.Embedding(3, 3)

    def forward(self, x, ids):
        logits = self.linear(x) + self.table(ids)
        return {"logits": logits, "best": logits.argmax(1)}


@pytest.fixture(scope="module", params=["pt2", "pt2 of 2 rows", "script", "onnx"])
def exported(request, tmp_path_factory):
    torch.manual_seed(0)
    module, path = TwoHeads().eval(), tmp_path_factory.mktemp("exported") / "model"
    example, options = (torch.tensor(X[:2]), torch.tensor(IDS[:2])), {}
    if request.param == "onnx":
        names = {"input_names": ["x", "ids"], "output_names": ["logits", "best"]}
        axes = {name: {0: "rows"} for listed in names.values() for name in listed}
        torch.onnx.export(module, example, path, dynamo=False, dynamic_axes=axes, **names)
        options = {"providers": ["TensorRT", {"name": "CUDA", "device_id": 0}, "CPU"]}
    elif request.param == "script":
        torch.jit.script(module).save(path)
        options = {
            "inputs": [
                {"name": "x", "dtype": "float32", "shape": [-1, 4]},
                {"name": "ids", "dtype": "int64", "shape": [-1]},
            ]
        }
    else:
        shapes = [{0: torch.export.Dim("rows")}] * 2 if request.param == "pt2" else None
        with path.open("wb") as file:
            torch.export.save(torch.export.export(module, example, dynamic_shapes=shapes), file)
    expected = {
        name: found.detach().numpy()
        for name, found in module(torch.tensor(X), torch.tensor(IDS)).items()
    }
    return (
        Loaded("onnx" if request.param == "onnx" else "torch", path, options=options),
        expected,
        path,
    )


def test_an_exported_model_takes_inputs_by_name_or_position(exported):
    model, expected, _ = exported
    named, positional = (
        {"ids": IDS, "x": X},
        [[row.tolist(), int(id)] for row, id in zip(X, IDS, strict=True)],
    )
    for found in (model(named), model.alone(named), model(positional)):
        assert found.keys() == expected.keys()
        for name in found:
            np.testing.assert_allclose(found[name], expected[name], atol=1e-5, strict=True)
    assert list(model(named, outputs=["best"])) == ["best"]


def test_its_signature_is_published_and_checked(exported):
    model, *_ = exported
    signature = msgspec.to_builtins(model.model.signature)
    found = [
        (t["name"], t["dtype"], t["shape"][1:]) for t in signature["inputs"] + signature["outputs"]
    ]
    assert found == [
        ("x", "float32", [4]),
        ("ids", "int64", []),
        ("logits", "float32", [3]),
        ("best", "int64", []),
    ]
    for batch, params, cause in [
        ({"x": X}, {}, "inputs are x, ids"),
        ({"x": X[:, :3], "ids": IDS}, {}, r"shape \[4\], not \[3\]"),
        ({"x": X, "ids": IDS + 0.5}, {}, "must be int64"),
        ({"x": X, "ids": IDS}, {"outputs": ["logit"]}, "Did you mean 'logits'"),
    ]:
        with pytest.raises(InputError, match=cause):
            model(batch, **params)


@pytest.mark.filterwarnings("ignore:Specified provider")
@pytest.mark.parametrize("exported", ["onnx"], indirect=True)
def test_a_provider_that_is_installed_and_does_not_start_is_named(exported, monkeypatch, caplog):
    installed, preloads = ["CUDAExecutionProvider", "CPUExecutionProvider"], []
    monkeypatch.setattr("onnxruntime.get_available_providers", lambda: installed)
    monkeypatch.setattr("onnxruntime.preload_dlls", lambda: preloads.append(True))
    with pytest.raises(ModelLoadError, match="None of the providers"):
        InProcess(exported[2], kind="onnx", device="cuda:0")
    caplog.clear()
    model = InProcess(exported[2], kind="onnx", options={"providers": ["CUDA", "CPU"]})
    assert model.predictor.signature.provider == "CPUExecutionProvider"
    assert "Passed over CUDAExecutionProvider" in caplog.text and len(preloads) == 2


@pytest.mark.parametrize("exported", ["onnx"], indirect=True)
def test_an_onnx_model_is_served_as_a_job_on_the_provider_that_it_names(exported, site):
    _, expected, path = exported
    with pytest.raises(ModelLoadError, match="None of the providers"):
        Loaded("onnx", path, options={"providers": ["OpenVINO"]})
    site.configure(f'[models.m]\nkind = "onnx"\nsource = "{path}"\nchunk_rows = 2')
    site.worker()
    assert site.client.signature()["provider"] == "CPUExecutionProvider"
    np.testing.assert_array_equal(
        site.client.infer({"x": X, "ids": IDS}, timeout=60)["best"], expected["best"]
    )
    result = site.client.infer({"x": X, "ids": [0, 1, 9, 1, 0]}, partial=True, timeout=60)
    assert list(result.errors) == [2]
