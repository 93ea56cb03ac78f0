from pathlib import Path

import pytest

from headrace.config import sglang_flags
from headrace.config.flags import flags, parse_launch_args, public_args, public_command, resolve_name
from headrace.config.model_args import ModelArgs
from headrace.core.errors import LaunchError


@pytest.fixture(autouse=True)
def no_admin_key(monkeypatch):
    monkeypatch.delenv("SGLANG_ADMIN_API_KEY", raising=False)


def parse(**options):
    return parse_launch_args({"model_path": "m", **options})


@pytest.mark.parametrize(
    ("name", "given", "expected"),
    [
        ("port", "8000", 8000),
        ("chunked_prefill_size", "-1", -1),
        ("context_length", "1.5k", 1500),
        ("max_total_tokens", "32Ki", 32768),
        ("mem_fraction_static", "0.5", 0.5),
        ("disable_radix_cache", "true", True),
        ("log_level", "WARNING", "warning"),
        ("weight_version", 7, "7"),
        ("tokenizer_path", Path("/a/b"), "/a/b"),
        ("json_model_override_args", '{"a": [1]}', {"a": [1]}),
        ("preferred_sampling_params", {"top_k": 3}, {"top_k": 3}),
        ("preferred_sampling_params", None, {}),
        ("host", "", "127.0.0.1"),
        ("api_key", None, None),
    ],
)
def test_values_may_be_typed_or_text(name, given, expected):
    args = parse(**{name: given})
    assert getattr(args if flags()[name].owner is ModelArgs else args.server, name) == expected


@pytest.mark.parametrize(
    "name", ["log_requests", "log_requests_format", "log_requests_level", "log_requests_target", "otlp_traces_endpoint"]
)
@pytest.mark.parametrize("value", [True, "7", "-1", "xml", "none", ["a", "b"], 1.5])
def test_no_value_of_a_flag_for_logs_or_traces_stops_a_launch(name, value, caplog):
    is_ignored = parse(**{name: value}) == parse()
    assert ("Ignoring it" in caplog.text) == is_ignored or value == "none"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model_path": None}, "--model-path is required"),
        ({"port": 70000}, "--port cannot be 70000.*65535"),
        ({"port": "80\n80"}, "--port cannot be"),
        ({"port": True}, "--port needs a value"),
        ({"max_running_requests": 0}, "--max-running-requests cannot be 0"),
        ({"mem_fraction_static": "nan"}, "--mem-fraction-static cannot be"),
        ({"dtype": "int3"}, "--dtype cannot be 'int3'. Choose from auto, bfloat16"),
        ({"json_model_override_args": "{a"}, "--json-model-override-args .*JSON"),
        ({"json_model_override_args": "[]"}, "--json-model-override-args .*object"),
        ({"api_key": ""}, "--api-key is empty"),
        ({"admin_api_key": " "}, "--admin-api-key is empty"),
        ({"api_key": ["se", "cret"]}, "--api-key cannot be that value"),
        ({"max_runing_requests": 1}, "Did you mean --max-running-requests"),
        ({"zzz": 1}, "Unknown flag '--zzz'.*--help"),
        ({"pipeline_parallel_size": 2}, "--pp-size .*not support. Set it to 1"),
        ({"load_format": "pt"}, "--load-format .*auto, dummy, gguf, safetensors"),
        ({"ssl_keyfile": "key.pem"}, "--ssl-keyfile .*Leave it out"),
    ],
)
def test_a_mistake_is_one_line_that_names_the_flag(options, message):
    with pytest.raises(LaunchError, match=message) as raised:
        parse(**options)
    assert "\n" not in str(raised.value)


def test_flags_that_turn_nothing_on_are_accepted_silently(caplog):
    neutral = {"tp_size": 1, "dp_size": "1", "disaggregation_mode": "null", "kv_cache_dtype": "auto"}
    off = {"quantization": None, "enable_lora": False, "lora_paths": [], "enable_torch_compile": False}
    assert parse(enable_metrics=True, enable_mixed_chunk=True, **neutral, **off) == ModelArgs(model_path="m")
    assert not caplog.records


@pytest.mark.parametrize("off", ["None", "false", False, "[]"])
def test_any_spelling_of_off_leaves_a_feature_off(off):
    names = ("quantization", "kv_cache_dtype", "enable_lora", "lora_paths", "max_lora_rank", "speculative_algorithm")
    assert parse(**dict.fromkeys(names, off)) == ModelArgs(model_path="m")


@pytest.mark.parametrize(
    ("given", "read"),
    [
        (Path("a"), ("a",)),
        ({"a": Path("b")}, ("a=b",)),
        ([Path("a"), {"lora_name": "b", "lora_path": Path("c")}], ("a", '{"lora_name": "b", "lora_path": "c"}')),
    ],
)
def test_adapters_may_be_listed_in_any_of_sglangs_ways(given, read):
    assert parse(lora_paths=given).lora_paths == read


def test_tuning_flags_share_one_warning(caplog):
    assert parse(attention_backend="fa3", cuda_graph_bs=[1, 2]) == ModelArgs(model_path="m")
    (record,) = caplog.records
    assert record.getMessage().endswith("--attention-backend, --cuda-graph-bs")


def test_a_real_flag_wins_over_the_sglang_table(monkeypatch):
    monkeypatch.setitem(sglang_flags.UNSUPPORTED, "port", ())
    assert parse(port=1).server.port == 1


def test_aliases_and_older_spellings():
    args = parse_launch_args({"model": "m", "stream_output": True})
    assert (args.model_path, args.incremental_streaming_output) == ("m", True)


def test_each_sglang_flag_is_in_exactly_one_table():
    names = [*sglang_flags.ALWAYS_ON, *sglang_flags.IGNORED, *sglang_flags.UNSUPPORTED, *sglang_flags.ALIASES]
    assert len(names) == len(set(names))
    assert set(sglang_flags.ALIASES.values()) <= {*names, *flags()}


def test_prefixes_must_be_unique_and_asked_for():
    resolved = [resolve_name(prefix, prefixes=True) for prefix in ("tp", "tensor-par", "model", "mem-frac")]
    assert resolved == ["tp_size", "tp_size", "model_path", "mem_fraction_static"]
    with pytest.raises(LaunchError, match="--max is ambiguous"):
        resolve_name("max", prefixes=True)
    with pytest.raises(LaunchError, match="Unknown flag"):
        parse(tp=1)


def test_the_admin_key_defaults_to_the_environment(monkeypatch):
    monkeypatch.setenv("SGLANG_ADMIN_API_KEY", "from-env")
    assert (parse().server.admin_api_key, parse(admin_api_key="given").server.admin_api_key) == ("from-env", "given")
    monkeypatch.setenv("SGLANG_ADMIN_API_KEY", "")
    with pytest.raises(LaunchError, match="SGLANG_ADMIN_API_KEY is empty"):
        parse()


def test_timeouts_default_to_sglangs_variables(monkeypatch):
    monkeypatch.setenv("SGLANG_REQ_WAITING_TIMEOUT", "2.5")
    monkeypatch.setenv("SGLANG_REQ_RUNNING_TIMEOUT", "-1")
    assert (parse().waiting_timeout, parse().running_timeout) == (2.5, None)
    assert parse(waiting_timeout=1).waiting_timeout == 1
    for value in ("soon", "nan"):
        monkeypatch.setenv("SGLANG_REQ_RUNNING_TIMEOUT", value)
        with pytest.raises(LaunchError, match="SGLANG_REQ_RUNNING_TIMEOUT"):
            parse()


def test_keys_can_be_withheld_from_a_child_process():
    assert parse(api_key="a", admin_api_key="b", port=1, tp_size=2).without_keys() == parse(port=1, tp_size=2)


def test_keys_are_hidden():
    public = public_args(parse(api_key="secret"))
    assert (public["api_key"], public["admin_api_key"], public["port"]) == ("[hidden]", None, 30000)
    command = public_command(["headrace", "serve", "--api-key", "secret", "--admin=secret", "--port", "1"])
    assert command == "headrace serve --api-key '[hidden]' '--admin=[hidden]' --port 1"


@pytest.mark.parametrize("given", ["none", "None", "null", "false", False, None])
def test_the_reasoning_parser_can_be_turned_off(given):
    assert parse(reasoning_parser=given).reasoning_parser == ("auto" if given is None else "none")
