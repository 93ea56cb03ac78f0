import json
import re
import shutil
from unittest import mock

import pytest

from headrace.cli.inspect_report import report
from headrace.cli.main import main
from headrace.config.model_args import ModelArgs
from headrace.core.errors import LaunchError
from headrace.engine.launch import launch_engine
from headrace.models.loading import preview
from headrace.models.weights.storage import precision_of
from headrace.runner.load import load_model
from headrace.runner.requirements import check_before_download, find_requirements
from tests.models.gguf.samples import sample
from tests.models.hub import install_hub
from tests.support.checkpoints import TINY_LLAMA, random_weights, write_checkpoint

LLAMA_8B = {
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": 128_256,
    "hidden_size": 4096,
    "intermediate_size": 14_336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131_072,
}


def config_only(folder, config):
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


def rows(model, **flags):
    lines = report(ModelArgs(model_path=str(model), device="cpu", **flags)).splitlines()
    return {name: cells for name, *cells in (re.split(r" {3,}", line) for line in lines)}


@pytest.fixture
def hub(tmp_path, tiny_model, monkeypatch):
    return install_hub(shutil.copytree(tiny_model, tmp_path / "hub"), tmp_path / "cache", monkeypatch)


def test_a_config_alone_gives_the_sizes_and_the_context_that_fits(tmp_path):
    found = rows(config_only(tmp_path, LLAMA_8B), host_memory=12 << 30)
    assert found["Architecture"] == ["LlamaForCausalLM, 32 layers, 8.0 billion parameters"]
    assert found["KV cache"] == ["131,072 bytes per token"]
    assert found["Chat format"] == ["unknown, because there is no tokenizer"]
    assert found["As published"] == ["15.0 GiB", "does not fit"]
    assert found["--quantization int8"] == ["7.9 GiB", "16,592 tokens"]  # half of the 4.05 GiB that is left
    assert found["--quantization int4"][0] == "4.7 GiB"


def test_a_quantized_config_counts_its_quantized_layers_and_its_float_embeddings(tmp_path):
    awq = {"quant_method": "awq", "bits": 4, "group_size": 128}
    found = rows(config_only(tmp_path, LLAMA_8B | {"quantization_config": awq}))
    assert found["As published"][0] == "6.0 GiB"  # 6.98 billion weights of 5 bits, and 1.05 billion of 16


@pytest.mark.parametrize("quantization", [None, "int8", "int4"])
@pytest.mark.parametrize("tied", [False, True])
def test_the_estimate_is_what_a_launch_loads(tmp_path, quantization, tied):
    config = TINY_LLAMA | {"hidden_size": 64, "intermediate_size": 77, "tie_word_embeddings": tied}
    folder = write_checkpoint(tmp_path / "model", config, random_weights(config))
    flags = {"quantization": quantization, "skip_tokenizer_init": True, "host_memory": 1 << 30}
    info = load_model(ModelArgs(model_path=str(folder), **flags)).info
    args = ModelArgs(model_path=config_only(tmp_path, config), **flags)
    needs = find_requirements(args)
    assert needs.weight_bytes(precision_of(args)) == info.model.weight_bytes
    assert needs.context_that_fits(args, 1 << 30) == info.limits.max_request_tokens


def test_the_chat_format_comes_from_the_template(tmp_path, tiny_model):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}{{ tools }}</think><tool_call></tool_call>")
    summary = "tool calls: qwen (built in, named by the template); reasoning: qwen3 (built in)"
    assert " ".join(rows(folder)["Chat format"]) == summary


def test_the_exit_status_says_only_whether_the_model_is_supported(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("headrace.cli.launch.start_logging", lambda _: None)
    monkeypatch.setattr("headrace.cli.launch.set_log_level", lambda _: None)
    assert main(["inspect", config_only(tmp_path, LLAMA_8B), "--host-memory", "1000000"]) == 0
    assert capsys.readouterr().out.count("does not fit") == 3
    assert main(["inspect", config_only(tmp_path, LLAMA_8B | {"hidden_act": "relu"})]) == 1
    assert "hidden_act 'relu' is not supported" in capsys.readouterr().err


def test_damaged_weights_on_disk_are_reported(tmp_path, tiny_model):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    (folder / "model.safetensors").write_bytes(b"\0" * 100)
    with pytest.raises(LaunchError, match="truncated or damaged"):
        rows(folder)


def test_no_weights_are_fetched_from_the_hub(hub):
    assert rows("org/tiny")["Format"] == ["safetensors"]
    assert "tokenizer.json" in hub.sent and not [file for file in hub.sent if file.endswith(".safetensors")]


def test_only_the_header_of_a_gguf_file_is_fetched(hub, monkeypatch):
    monkeypatch.setattr(preview, "_FIRST_BYTES", 64)
    path = shutil.copy(sample("qwen3"), hub.folder / "model.gguf")
    remote, local = rows("org/tiny/model.gguf", host_memory=1 << 30), rows(path, host_memory=1 << 30)
    assert list(remote.items())[1:] == list(local.items())[1:]
    assert hub.sent == [] and 0 < hub.bytes_read < path.stat().st_size / 2


def test_a_broken_gguf_file_on_the_hub_is_refused_by_its_own_name(hub):
    (hub.folder / "model.gguf").write_bytes(b"GGUF\x09\0\0\0" + bytes(100))
    with pytest.raises(LaunchError, match=r"^org/tiny/model\.gguf: GGUF version 9 is not supported"):
        launch_engine(ModelArgs(model_path="org/tiny/model.gguf"), print)
    with pytest.raises(LaunchError, match=r"org/tiny has no file 'other\.gguf'"):
        rows("org/tiny/other.gguf")
    assert hub.sent == []


@pytest.mark.parametrize(
    ("flags", "broken", "cause"),
    [
        ({"host_memory": 1000}, None, r"need about .* but .* is available"),
        ({"context_length": 1 << 30}, None, "--context-length"),
        ({"chat_template": "missing.jinja"}, None, "--chat-template"),
        ({}, "tokenizer.json", "tokenizer.json"),
    ],
)
def test_a_launch_that_would_fail_downloads_no_weights(hub, flags, broken, cause):
    if broken:
        (hub.folder / broken).write_text("{")
    with pytest.raises(LaunchError, match=cause):
        launch_engine(ModelArgs(model_path="org/tiny", device="cpu", **flags), print)
    assert not [file for file in hub.sent if file.endswith(".safetensors")]


@pytest.mark.parametrize("model", ["org/tiny", "org/tiny/model.gguf"])
def test_a_gguf_file_that_gives_the_tokenizer_is_not_downloaded(hub, model):
    shutil.copy(sample("qwen3"), hub.folder / "model.gguf")
    assert rows(model, tokenizer_path="org/tiny/model.gguf")["Chat format"][0].startswith("tool calls")
    assert "model.gguf" not in hub.sent


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        (["a-BF16.gguf", "a-Q4_K_M.gguf", "mmproj-F16.gguf"], r"name one, such as org/tiny/a-Q4_K_M\.gguf"),
        (["tf_model.h5", "training_args.bin"], "org/tiny has no weights as safetensors, pytorch_model.bin or GGUF"),
    ],
)
def test_a_repository_with_a_config_but_no_safetensors_is_refused(hub, files, cause):
    (hub.folder / "model.safetensors").unlink()
    for file in files:
        (hub.folder / file).touch()
    with pytest.raises(LaunchError, match=cause):
        rows("org/tiny")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"intermediate_size": 8}, "has shape"),
        ({"num_hidden_layers": 9}, "no tensor model.layers"),
        ({"attention_bias": False}, "config.json has no use for"),
    ],
)
def test_tensors_that_do_not_fit_the_config_are_refused_as_a_launch_would(tmp_path, changes, cause):
    config = TINY_LLAMA | {"attention_bias": True}
    folder = write_checkpoint(tmp_path / "model", config | changes, random_weights(config))
    for check in (find_requirements, load_model):
        with pytest.raises(LaunchError, match=cause):
            check(ModelArgs(model_path=str(folder), skip_tokenizer_init=True))


def test_a_gguf_file_whose_tensors_do_not_fit_its_metadata_is_not_downloaded(hub):
    key = b"qwen3.feed_forward_length\4\0\0\0"
    (hub.folder / "model.gguf").write_bytes(sample("qwen3").read_bytes().replace(key + b"\x20", key + b"\x40"))
    with pytest.raises(LaunchError, match=r"^org/tiny/model\.gguf: .* but the metadata implies \[64, 256\]"):
        launch_engine(ModelArgs(model_path="org/tiny/model.gguf"), print)
    assert hub.sent == []


def test_the_layers_must_split_among_the_ranks(tmp_path):
    with pytest.raises(LaunchError, match="--tp-size 64 is more than the model's 32 attention heads"):
        rows(config_only(tmp_path, LLAMA_8B), tp_size=64)


def test_settings_in_a_file_of_their_own_count_in_the_estimate(hub):
    config_only(hub.folder, LLAMA_8B)
    (hub.folder / "quant_config.json").write_text('{"w_bit": 4, "q_group_size": 128, "zero_point": true}')
    assert rows("org/tiny")["As published"][0] == "6.0 GiB"
    check_before_download(ModelArgs(model_path="org/tiny", device="cpu", host_memory=8 << 30), print)


def test_a_hub_that_serves_only_whole_files_still_launches(hub, monkeypatch, caplog):
    shutil.copy(sample("qwen3"), hub.folder / "model.gguf")
    monkeypatch.setattr(hub, "open", mock.Mock(side_effect=ConnectionError("no ranges")))
    check_before_download(ModelArgs(model_path="org/tiny/model.gguf"), print)
    assert "not checked before its download" in caplog.text
    with pytest.raises(LaunchError, match="no ranges"):
        rows("org/tiny/model.gguf")


def test_an_mmproj_file_that_is_left_out_is_not_looked_for(hub):
    shutil.copy(sample("qwen3"), hub.folder / "model.gguf")
    assert rows("org/tiny/model.gguf", mmproj="org/tiny/other.gguf", language_model_only=True)["Serves"] == ["text"]


@pytest.mark.parametrize("field", ["hidden_size", "vocab_size", "num_local_experts"])
def test_an_absurd_size_is_refused(tmp_path, field):
    moe = {"architectures": ["MixtralForCausalLM"], "head_dim": 128, "num_local_experts": 8, "num_experts_per_tok": 2}
    with pytest.raises(LaunchError, match="which is too large"):
        rows(config_only(tmp_path, LLAMA_8B | moe | {field: 2**40}))


def test_an_error_in_modelopts_file_names_that_file(tmp_path):
    (tmp_path / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "W4A8_AWQ"}}')
    with pytest.raises(LaunchError, match=r"hf_quant_config\.json: .*W4A8_AWQ"):
        rows(config_only(tmp_path, LLAMA_8B))
