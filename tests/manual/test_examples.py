"""Every code block of the manual is run, or else checked. One of an unknown kind fails."""

import json
import re
import shutil
from functools import cache
from pathlib import Path

import pytest
import yaml

from tests.manual.commands import CHECKS, check, launch_args, words_of
from tests.manual.pages import PAGES, Block, blocks, code_spans
from tests.manual.snippets import Interpreter
from tests.manual.terminal import SMALL, Terminal
from tests.models.gguf.samples import sample
from tests.support.adapters import write_adapter
from tests.support.checkpoints import FAMILIES, write_tiny_llama
from tests.support.diffusion import DIFFUSION, MASK
from tests.support.pdfs import write_pdf
from tests.support.server import Server
from tests.support.vision import noise, write_tiny_smolvlm

COMMAND = re.compile(rf"(\$ |\.venv/bin/)?({'|'.join(CHECKS)}|curl) +[\w'\".-]")
CLIENTS_PAGE = "docs/clients.md"  # tests/clients/test_agents.py runs its examples, which need the clients installed
BRIEF = ("--preferred-sampling-params", '{"max_new_tokens": 160}')  # a random model pads a tool call with whitespace


@pytest.fixture(scope="module")
def stand_in(tiny_model, tmp_path_factory):
    """Returns a function that gives a tiny model of the same kind as the one named."""

    @cache
    def find(name):
        if "MiniLM" in name:
            return name
        if "SDAR" in name:
            return str(write_tiny_llama(tmp_path_factory.mktemp("sdar"), **DIFFUSION["sdar"], mask_token_id=MASK))
        if name.endswith(".gguf"):
            return str(sample("qwen3"))
        if "V3.2" in name:
            return str(write_tiny_llama(tmp_path_factory.mktemp("sparse"), **FAMILIES["deepseek_v32"]))
        return str(write_tiny_smolvlm(tmp_path_factory.mktemp("vision"))) if "VLM" in name else tiny_model

    return find


@pytest.fixture(scope="module")
def shared(tiny_model):
    with Server(tiny_model, *SMALL, *BRIEF) as server:
        yield server


@pytest.fixture(scope="module")
def files(tiny_model, tmp_path_factory):
    """Creates the files that the examples assume to exist."""
    folder = tmp_path_factory.mktemp("files")
    for seed, name in enumerate(("sql", "poet")):
        write_adapter(folder / "adapters" / name, tiny_model, seed=seed)
    noise(64, 48).save(folder / "photo.jpg")
    (folder / "report.pdf").write_bytes(write_pdf(["One", "Two"]))
    weights = write_tiny_llama(tmp_path_factory.mktemp("trained"), seed=1) / "model.safetensors"
    for name in ("model.safetensors", "changed.safetensors"):
        shutil.copy(weights, folder / name)
    return folder


@pytest.fixture
def follow(shared, stand_in, files, monkeypatch):
    monkeypatch.chdir(files)

    def follow(page, examples):
        for block in examples:
            if block.language == "yaml":
                Path("server.yaml").write_text(block.text)
            elif block.language.startswith("json") and "custom_id" in block.text:
                Path("requests.jsonl").write_text(block.text)
        with Terminal(shared, stand_in) as terminal, Interpreter(page, shared, stand_in) as interpreter:
            for block in examples:
                try:
                    if block.language == "sh":
                        terminal.run(block.text)
                    elif block.language == "python":
                        interpreter.run(block, terminal.local(block.text))
                    else:
                        check_data(block, shared)
                except BaseException as error:
                    error.add_note(f"in the block at {page}:{block.line}")
                    raise

    return follow


def check_data(block, server):
    def constrain(**grammar):
        server.generate(text="One", sampling_params=grammar | {"max_new_tokens": 4})

    match block.language:
        case "json" if "structural_tag" in block.text:
            constrain(structural_tag=block.text)
        case "json" | "jsonl":  # one value, a field of one, or one on each line
            text = block.text.replace("}\n{", "},{")
            json.loads(f"{{{text}}}" if text.startswith('"') else f"[{text}]")
        case "gbnf":
            constrain(ebnf=block.text)
        case "yaml":
            assert yaml.safe_load(block.text)
            Path("block.yaml").write_text(block.text)
            launch_args(["MODEL", "--config", "block.yaml"])
        case "text":
            assert not any(map(COMMAND.match, block.text.splitlines())), "a command belongs in an `sh` block"
        case other:
            raise AssertionError(f"{__file__} has no check for a block of the language {other!r}")


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page) and page != CLIENTS_PAGE])
def test_the_examples_work(page, follow, shared):
    follow(page, blocks(page))
    shared.assert_healthy()


@pytest.mark.parametrize("page", PAGES)
def test_commands_in_the_prose_exist(page):
    for span in filter(COMMAND.match, code_spans(page)):
        if not span.startswith("curl"):
            check(words_of(span.replace("…", ""), {}))


@pytest.mark.parametrize(
    ("language", "text", "complaint"),
    [
        ("", "anything", "no check for a block"),
        ("text", "headrace serve --prot 1", "belongs in"),
        ("sh", "wget localhost:30000", "no check for `wget`"),
        ("sh", "headrace serve m --device cuda --tp-sise 8", "tp-sise"),
        ("sh", "curl localhost:30000/generate -d '{\"txt\": 1}'", "400"),
        ("sh", "make tset", "No rule"),
        ("sh", "make serve ARGS=--prot", "prot"),
        ("sh", "pip install 'headrace'", "not ours"),
        ("sh", "pip install '.[gpu]'", "no such extra"),
        ("sh", "python -m tests.sim.simulate --sed 1", "unknown to"),
        ("python", "client.chats", "chats"),
        ("yaml", "prot: 1", "prot"),
    ],
)
def test_a_wrong_example_is_caught(follow, language, text, complaint):
    with pytest.raises(Exception, match=complaint):
        follow("README.md", [Block(1, language, f"{text}\n")])
