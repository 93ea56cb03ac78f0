import pytest

from headrace.cli.arguments import read_options
from headrace.config.flags import parse_launch_args
from headrace.core.errors import LaunchError

CONFIG = """\
# A comment
model-path: org/modèle
port: 8000
max_running_requests: 4
weight-version: 1.10
api-key: 0123
disable-radix-cache: yes
revision:
tp: 1
disaggregation-mode: null
preferred-sampling-params:
  temperature: 0.5
"""


def parse(*words):
    return parse_launch_args(read_options([str(word) for word in words]))


def test_an_sglang_command_line_works():
    line = (
        "--model org/m --tp 1 --trust-remote-code --cuda-graph-bs 1 2 4 --port=1 --port 8000 --enable-metrics "
        "--chunked-prefill-size -1 --mem-fraction 0.8 --disable-radix-cache --served_model_name=a=b"
    )
    args = parse(*line.split())
    assert (args.model_path, args.server.port, args.chunked_prefill_size) == ("org/m", 8000, -1)
    assert (args.mem_fraction_static, args.disable_radix_cache, args.served_model_name) == (0.8, True, "a=b")


def test_a_leading_word_is_the_model():
    assert parse("org/m", "--port", 1).model_path == "org/m"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--port"], "--port needs a value"),
        (["--api-key", "--port", "1"], "--api-key needs a value"),
        (["--api-key="], "--api-key is empty"),
        (["--port", "1", "2"], "--port cannot be"),
        (["--trust-remote-code", "-tp", "2"], "two dashes"),
        (["--pp", "2"], "--pp-size"),
        (["--config"], "--config needs"),
        (["--config", "absent.yaml"], "absent.yaml: No such file"),
        (["--"], "Unknown flag"),
    ],
)
def test_mistakes_are_named(words, message):
    with pytest.raises(LaunchError, match=message):
        parse("--model", "m", *words)


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_a_config_file_is_read_as_written(tmp_path, encoding, newline):
    path = tmp_path / "server.yaml"
    path.write_text(CONFIG, encoding=encoding, newline=newline)
    args = parse("--config", path)
    assert (args.model_path, args.server.port, args.max_running_requests, args.revision) == (
        "org/modèle",
        8000,
        4,
        None,
    )
    assert (args.weight_version, args.server.api_key, args.disable_radix_cache) == ("1.10", "0123", True)
    assert args.preferred_sampling_params == {"temperature": 0.5}


def test_the_command_line_wins_under_any_spelling(tmp_path):
    path = tmp_path / "server.yaml"
    path.write_text(CONFIG, encoding="utf-8")
    args = parse("--model", "other", "--config", path, "--max-running", 9, "--disable-radix-cache", "false")
    assert (args.model_path, args.max_running_requests, args.disable_radix_cache) == ("other", 9, False)
    assert args.server.port == 8000


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"port: 1\napi-key: secret: x\n", "server.yaml: line 2 is not valid YAML"),
        (b"- port\n", "`flag: value` lines"),
        (b"prot: 1\n", "server.yaml: .*Did you mean --port"),
        (b"model: a\nmodel_path: b\n", "line 2 sets --model-path a second time"),
        (b"host: \xe9\n", "not UTF-8"),
        (b"api-key:\n", "--api-key is empty"),
        (b"port: 1\nhost: !!python/name:os.getcwd x\n", "line 2 is not valid YAML"),
    ],
)
def test_a_bad_config_file_is_explained(tmp_path, content, message):
    path = tmp_path / "server.yaml"
    path.write_bytes(content)
    with pytest.raises(LaunchError, match=message) as raised:
        parse("--model", "m", "--config", path)
    assert "secret" not in str(raised.value)
