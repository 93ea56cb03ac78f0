import pytest

from headrace.config.model_args import ModelArgs
from headrace.core.errors import LaunchError
from headrace.runner import device
from headrace.runner.load import load_model


@pytest.fixture
def resolve(tmp_path, monkeypatch):
    def resolve(asked, files=("nvidiactl", "nvidia3"), visible=None, installed=("torch", "triton")):
        (tmp_path / "dev").mkdir()
        for file in files:
            (tmp_path / "dev" / file).touch()
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        if visible is not None:
            monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        monkeypatch.setattr(device, "find_spec", lambda name: name if name in installed else None)
        return device.resolve_device(ModelArgs(model_path="m", device=asked), tmp_path)

    return resolve


@pytest.mark.parametrize(
    ("asked", "machine", "chosen"),
    [
        ("auto", {}, "cuda"),
        ("cuda", {"visible": "1"}, "cuda"),
        ("auto", {"files": ["nvidiactl"]}, "cpu"),
        ("auto", {"visible": "", "installed": []}, "cpu"),
        ("auto", {"visible": "-1"}, "cpu"),
        ("cpu", {"installed": []}, "cpu"),
    ],
)
def test_the_device_is_chosen(resolve, asked, machine, chosen):
    assert resolve(asked, **machine) == chosen


@pytest.mark.parametrize(
    ("asked", "machine", "named"),
    [
        ("auto", {"installed": []}, r"lacks torch and triton.*\[cuda\]"),
        ("auto", {"installed": ["torch"]}, "lacks triton"),
        ("cuda", {"files": []}, "no NVIDIA GPU"),
        ("cuda", {"visible": ""}, "CUDA_VISIBLE_DEVICES"),
    ],
)
def test_there_is_no_silent_fallback(resolve, asked, machine, named):
    with pytest.raises(LaunchError, match=f"{named}.*--device cpu"):
        resolve(asked, **machine)


def test_int8_kv_is_refused_on_a_gpu(monkeypatch):
    monkeypatch.setattr("headrace.runner.load.resolve_device", lambda _: "cuda")
    with pytest.raises(LaunchError, match="--kv-cache-dtype int8 cannot be combined with the cuda backend"):
        load_model(ModelArgs(model_path="absent", kv_cache_dtype="int8"))
