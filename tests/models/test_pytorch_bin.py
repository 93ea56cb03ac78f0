import json
import os
import pickle
import random
import shutil
import subprocess
import sys
import zipfile
from collections import OrderedDict

import pytest
import torch
from safetensors.torch import load_file, save_file

from headrace.cli.inspect_report import report
from headrace.config.model_args import ModelArgs
from headrace.core.errors import LaunchError
from headrace.formats.torch_zip import MAX_PICKLE_BYTES
from headrace.models.loading.checkpoint import needs_download
from headrace.models.loading.pytorch_bin import BinTensors
from headrace.models.weights.tensors import Safetensors
from headrace.runner.requirements import check_before_download
from tests.models.hub import install_hub
from tests.support.checkpoints import random_weights, write_checkpoint
from tests.support.embedders import embed, write_tiny_bert
from tests.support.plans import generate, load

BIN = "pytorch_model.bin"


def to_bin(folder, shards=1, **extra):
    """Replaces the folder's safetensors by .bin files, and returns their names."""
    tensors = {name: values.clone() for name, values in load_file(folder / "model.safetensors").items()} | extra
    (folder / "model.safetensors").unlink()
    files = [BIN] if shards == 1 else [f"pytorch_model-{at + 1:05}-of-{shards:05}.bin" for at in range(shards)]
    weight_map = {name: files[at % shards] for at, name in enumerate(tensors)}
    for file in files:
        torch.save({name: tensors[name] for name in tensors if weight_map[name] == file}, folder / file)
    if shards > 1:
        (folder / f"{BIN}.index.json").write_text(json.dumps({"weight_map": weight_map}))
    return files


def answer(model, **args):
    return generate(load(model, "reference", **args)[0], list(range(3, 23)), 3)


def rewrite(path, compression=zipfile.ZIP_STORED, **changes):
    """Writes the archive again. `changes` maps the end of a member's name to a function of its bytes."""
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, data in members.items():
            archive.writestr(name, changes.get(name.partition("/")[2], bytes)(data))


@pytest.fixture
def folder(tmp_path, config):
    return write_checkpoint(tmp_path / "model", config, random_weights(config))


@pytest.fixture
def hub(tmp_path, tiny_model, monkeypatch):
    return install_hub(shutil.copytree(tiny_model, tmp_path / "hub"), tmp_path / "cache", monkeypatch)


@pytest.mark.parametrize("protocol", [2, 4])
def test_tensors_have_the_same_bits_as_in_safetensors(tmp_path, protocol):
    base = torch.randn(7, 5)
    tensors = OrderedDict(
        base=base, tied=base, rows=base[2:5], scalar=base[3, 1], empty=base[7:], row=base.T[:, :1].T,
        parameter=torch.nn.Parameter(base * 2), half=base.half()[1:], bfloat=base.bfloat16()[1:],
        fp8=base.to(torch.float8_e4m3fn)[1:], position_ids=torch.arange(9).expand(1, -1)[:, 2:],
        codes=torch.arange(6, dtype=torch.int32), bytes=torch.arange(6, dtype=torch.uint8)[1:],
    )  # fmt: skip
    tensors._metadata = {"": {"version": 1}}  # as `state_dict` sets it
    torch.save(tensors, tmp_path / BIN, pickle_protocol=protocol)
    save_file({name: each.detach().clone() for name, each in tensors.items()}, tmp_path / "model.safetensors")
    ours, theirs = BinTensors(tmp_path, [BIN]), Safetensors(tmp_path)
    assert ours.shapes() == theirs.shapes()
    for name, shape in theirs.shapes().items():
        dtype = theirs.dtype(name)
        assert ours.dtype(name) == dtype
        is_float = dtype in ("F32", "F16", "BF16")
        read = [each.read(name, shape) if is_float else each.read_raw(name, shape, dtype) for each in (ours, theirs)]
        assert read[0].tobytes() == read[1].tobytes()
    assert ours.read_part("rows", (3, 5), 1, range(1, 4)).tobytes() == base[2:5, 1:4].numpy().tobytes()


@pytest.mark.parametrize("shards", [1, 3])
def test_a_decoder_answers_as_from_safetensors(folder, shards):
    expected = answer(folder)
    files = to_bin(folder, shards)
    assert answer(folder) == expected
    assert load(folder)[1].model.load_format == "pt"
    with pytest.raises(LaunchError, match=r"--load-format safetensors: .* has only \.bin weights"):
        load(folder, load_format="safetensors")
    (folder / files[-1]).unlink()
    with pytest.raises(LaunchError, match=f"has no {'model.safetensors' if shards == 1 else files[-1]}"):
        load(folder)


def test_an_encoder_with_position_ids_embeds_as_from_safetensors(tmp_path, caplog):
    def vector():
        return embed(load(tmp_path, "reference")[0], [([5, 6, 7], [])])[0].tobytes()

    write_tiny_bert(tmp_path)
    expected = vector()
    to_bin(tmp_path, **{"embeddings.position_ids": torch.arange(64).expand(1, -1)})
    assert vector() == expected
    assert "no use for" not in caplog.text


def test_loading_imports_no_torch(folder):
    to_bin(folder)
    script = f"import sys, tests.support.plans as p; p.load({str(folder)!r}, 'cpu'); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_safetensors_in_the_folder_win(folder):
    (folder / BIN).write_text("never read")
    assert load(folder)[1].model.load_format == "safetensors"


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ({"w": torch.ones(2, 3).T}, "w is not contiguous"),
        ({"w": torch.ones(1).expand(4)}, "w is not contiguous"),
        ({"w": torch.ones(2)._neg_view()}, "negated"),
        ({"model": {"w": torch.ones(2)}}, "'model' is not a tensor"),
        ([torch.ones(2)], "not hold a dictionary"),
        (torch.nn.Linear(2, 2), r"names 'torch\.nn\.modules\.linear\.Linear', which is not on the allowlist"),
    ],
)
def test_unsupported_content_is_refused(tmp_path, content, cause):
    torch.save(content, tmp_path / BIN)
    with pytest.raises(LaunchError, match=f"{BIN}: .*{cause}.*convert the checkpoint to safetensors"):
        BinTensors(tmp_path, [BIN])


def test_no_code_runs(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"w": Trap()}, tmp_path / BIN)
    with pytest.raises(LaunchError, match="not on the allowlist"):
        BinTensors(tmp_path, [BIN])
    assert not (tmp_path / "ran").exists()


def in_pickle(old, new):
    return {"data.pkl": lambda data: data.replace(old, new)}


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"compression": zipfile.ZIP_DEFLATED}, "compressed"),
        ({"byteorder": lambda _: b"big"}, "not little-endian"),
        ({"data.pkl": lambda _: bytes(MAX_PICKLE_BYTES + 1)}, "the limit is 8,388,608"),
        ({"data.pkl": lambda _: b"})" + pickle.TUPLE1 * 100 + b"Ns."}, "keys are not strings"),
        ({"data.pkl": lambda _: pickle.BYTEARRAY8 + (1 << 50).to_bytes(8, "little")}, "EOFError"),
        ({"data/0": lambda data: data[:-4]}, "does not have the size"),
        (in_pickle(b"QK\0", b"QK\1"), "w reaches outside its storage"),  # the offset
        (in_pickle(b"QK\0", b"QJ\xff\xff\xff\xff"), "damaged.*>= 0"),
        (in_pickle(b"K\2K\3\x86", b"K\3K\3\x86"), "w reaches outside its storage"),  # the shape
        (in_pickle(b"K\3K\1\x86", b"K\1\x85"), "differ in length"),  # the strides
        (in_pickle(b"X\1\0\0\0000", b"X\1\0\0\0009"), "has no data/9"),  # the storage's key
    ],
)
def test_a_changed_archive_is_refused(tmp_path, changes, cause):
    torch.save({"w": torch.ones(2, 3)}, tmp_path / BIN)
    rewrite(tmp_path / BIN, **changes)
    with pytest.raises(LaunchError, match=cause):
        BinTensors(tmp_path, [BIN])


def test_a_damaged_file_is_read_or_refused(tmp_path):
    torch.save({"w": torch.ones(2, 3)}, path := tmp_path / BIN)
    rng, whole = random.Random(0), path.read_bytes()
    for length in range(0, len(whole), 97):
        path.write_bytes(whole[:length])
        with pytest.raises(LaunchError, match="truncated or damaged"):
            BinTensors(tmp_path, [BIN])
    refused = 0
    for _ in range(1000):
        damaged = bytearray(whole)
        damaged[rng.randrange(len(whole))] = rng.randrange(256)
        path.write_bytes(damaged)
        try:
            tensors = BinTensors(tmp_path, [BIN])
        except LaunchError:
            refused += 1
        else:
            assert all(tensors.read(name, shape).size <= 6 for name, shape in tensors.shapes().items())
    assert refused > 100


def sent_weights(hub):
    return [file for file in hub.sent if file.endswith((".bin", ".safetensors"))]


@pytest.mark.parametrize("shards", [1, 2])
def test_a_repository_is_inspected_without_its_weights_and_downloaded_once(hub, monkeypatch, shards):
    expected, files = answer(hub.folder), to_bin(hub.folder, shards)
    (hub.folder / "2_Dense").mkdir()
    for other in ("2_Dense/model.safetensors", "training_args.bin"):
        (hub.folder / other).touch()
    args = ModelArgs(model_path="org/tiny", device="cpu")
    check_before_download(args, print)
    assert ["Format", "pt"] in map(str.split, report(args).splitlines())
    assert needs_download(args)
    assert not sent_weights(hub)
    assert 0 < hub.bytes_read < (hub.folder / files[0]).stat().st_size / 10
    assert answer("org/tiny") == expected
    assert sent_weights(hub) == files
    for call in ("list_repo_files", "snapshot_download", "hf_hub_download"):
        monkeypatch.setattr(f"huggingface_hub.{call}", lambda *_, **__: pytest.fail("a cached model needs no network"))
    assert not needs_download(args)
    assert answer("org/tiny") == expected


@pytest.mark.parametrize("cached", [[], [BIN]])
def test_safetensors_in_the_repository_win(hub, cached):
    (hub.folder / BIN).write_text("never read")
    hub.snapshot_download("org/tiny", None, ["config.json", *cached])
    hub.sent = []
    report(ModelArgs(model_path="org/tiny", device="cpu"))
    assert not sent_weights(hub)
    assert load("org/tiny")[1].model.load_format == "safetensors"
    assert sent_weights(hub) == ["model.safetensors"]


def test_what_another_program_cached_loads_without_the_hub(hub):
    to_bin(hub.folder)
    (hub.folder / "generation_config.json").write_text("{}")
    hub.snapshot_download("org/tiny", None, [path.name for path in hub.folder.iterdir()])
    hub.error = ConnectionError("no route")
    check_before_download(ModelArgs(model_path="org/tiny", device="cpu"), print)
    assert load("org/tiny")[1].model.load_format == "pt"


def test_the_legacy_format_is_refused_everywhere_and_not_downloaded(hub):
    to_bin(hub.folder)
    torch.save({"w": torch.ones(2)}, hub.folder / BIN, _use_new_zipfile_serialization=False)
    remote, local = (ModelArgs(model_path=path, device="cpu") for path in ("org/tiny", str(hub.folder)))
    for check in (
        lambda: report(remote),
        lambda: check_before_download(remote, print),
        lambda: report(local),
        lambda: load(hub.folder),
    ):
        with pytest.raises(LaunchError, match=f"{BIN}: it has torch.save's legacy format"):
            check()
    assert not sent_weights(hub)
