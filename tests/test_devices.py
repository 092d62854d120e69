from types import SimpleNamespace

import pynvml
import pytest

from batchwell import ConfigError
from batchwell.config import settings
from batchwell.launch.devices import Gpu, MemoryGauge, bind, choose
from batchwell.launch.queues import default_queues
from batchwell.store.registry import Memory
from client import doctor

GPUS = [Gpu(number, f"GPU-{number}abc", f"Card {number}") for number in range(3)]


def chosen(index, visible=None, gpus=GPUS, insist=False):
    variables = {} if visible is None else {"CUDA_VISIBLE_DEVICES": visible}
    device = choose(index, gpus, variables, insist)
    return device.torch_name, device.variables["CUDA_VISIBLE_DEVICES"]


@pytest.mark.parametrize(
    ("index", "visible", "entry"),
    [
        (1, None, "1"),
        (0, "2,0", "2"),
        (1, "2, 0", "0"),
        (0, "GPU-1a", "GPU-1a"),
        (1, "MIG-a,MIG-b", "MIG-b"),
    ],
)
def test_a_queue_means_that_entry_of_the_visible_devices(index, visible, entry):
    assert chosen(index, visible) == ("cuda:0", entry)


@pytest.mark.parametrize(("visible", "gpus"), [(None, []), ("", GPUS), ("-1", GPUS)])
def test_with_no_gpu_at_all_it_means_the_cpu(visible, gpus):
    assert chosen(3, visible, gpus) == ("cpu", "")
    with pytest.raises(ConfigError, match="none is visible"):
        chosen(0, visible, gpus, insist=True)


@pytest.mark.parametrize(("index", "visible"), [(3, None), (1, "2"), (1, "0,-1,2"), (0, "7")])
def test_a_missing_gpu_on_a_host_with_gpus_is_an_error(index, visible):
    with pytest.raises(ConfigError, match=r"no (such )?GPU"):
        chosen(index, visible)


def test_a_cards_memory_is_read_by_its_uuid_and_may_be_unknown(monkeypatch):
    cards = {"GPU-b": SimpleNamespace(used=3, total=80)}

    def handle(uuid):
        if uuid not in cards:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NO_PERMISSION)
        return uuid

    monkeypatch.setattr(pynvml, "nvmlInit", lambda: None)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByUUID", handle)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetMemoryInfo", cards.get)
    gpus = [Gpu(0, "GPU-a", "A"), Gpu(1, "GPU-b", "B")]
    readings = [MemoryGauge(choose(n, gpus, {}, False)).read() for n in (0, 1)]
    assert readings == [None, Memory(3, 80)]


@pytest.fixture
def second_card_lost(monkeypatch, tmp_path):
    def handle(number):
        if number == 1:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_GPU_IS_LOST)
        return GPUS[number]

    for name, function in {
        "Init": lambda: None,
        "Shutdown": lambda: None,
        "DeviceGetCount": lambda: len(GPUS),
        "DeviceGetHandleByIndex": handle,
        "DeviceGetUUID": lambda gpu: gpu.uuid,
        "DeviceGetName": lambda gpu: gpu.name,
    }.items():
        monkeypatch.setattr(pynvml, f"nvml{name}", function)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    monkeypatch.chdir(tmp_path)


def test_a_lost_card_stops_only_its_own_worker(second_card_lost, capsys):
    assert bind("gpu2").variables["CUDA_VISIBLE_DEVICES"] == GPUS[2].uuid
    with pytest.raises(ConfigError, match="cannot reach GPU 1: GPU is lost"):
        bind("gpu1")
    assert default_queues(settings.load(None)) == ["gpu0", "gpu2"]
    assert "gpu1: NVIDIA's driver cannot reach GPU 1" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("torchs", "drivers", "level", "words"),
    [
        ("13.0", 12080, "problem", "CUDA 13.0, and NVIDIA's driver supports CUDA 12.8. Upgrade"),
        ("12.9", 12020, "ok", "supports CUDA 12.2"),
        ("12.6", 13000, "ok", "supports CUDA 13.0"),
        (None, 13000, "problem", "cannot use a GPU"),
    ],
)
def test_doctor_compares_the_driver_with_torchs_cuda(
    second_card_lost, monkeypatch, tmp_path, torchs, drivers, level, words
):
    for name, text in {
        "torch/version.py": f"cuda = {torchs!r}",
        "torch-2.13.0.dist-info/METADATA": "Name: torch\nVersion: 2.13.0",
    }.items():
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(pynvml, "nvmlSystemGetCudaDriverVersion", lambda: drivers)
    found = next(each for each in doctor.examine() if "CUDA" in each.text)
    assert found.level == level and words in found.text
