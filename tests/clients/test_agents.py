"""Runs the examples of docs/clients.md, in which real agents read a file with a tool.

The server is real too, but its model is scripted: a real one would need minutes on a CPU for an agent's prompt, and a
small one does not call tools reliably. The model can give `ANSWER` only if the file's text has reached its prompt.
"""

import json
import os
import shlex
import signal
import subprocess
from contextlib import ExitStack, suppress
from functools import partial

import pytest

from tests.clients.conftest import CLIENTS
from tests.manual.pages import blocks
from tests.support.scripted_model import START, write_scripted_model
from tests.support.server import TIMEOUT, Server, wait_until

pytestmark = pytest.mark.clients

CODEX_CONFIG, CODEX, CLAUDE, VERCEL, VARIABLES, LANGCHAIN, PYDANTIC_AI = (
    block.text for block in blocks("docs/clients.md")
)
CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
KEY, PAGE_SIZE = "my-key", 16
SECRET, PLAN, ANSWER = "marmalade", "I should read the note.", "The note names a preserve."


def replaced(text, old, new):
    assert old in text
    return text.replace(old, new)


def call_then_answer(name, arguments):
    call = ["<tool_call>", f'\n{{"name": "{name}", "arguments": ', json.dumps(arguments), "}\n</tool_call>"]
    return {
        START: ["<think>", PLAN, "</think>", *call],
        "<tool_response>": ["<think>", "That is not the note.", "</think>", "The tool has failed."],
        SECRET: ["<think>", "Now I have the note.", "</think>", ANSWER],
    }


class Workspace:
    """Runs clients in a temporary folder, with a home of their own and none of this machine's environment."""

    def __init__(self, root, server):
        self._root, self.server = root, server
        self._environment = {
            "PATH": os.pathsep.join([str(CLIENTS / "node_modules/.bin"), str(CLIENTS / "bin"), os.defpath]),
            "HOME": str(root / "home"),
            "TMPDIR": str(root / "tmp"),
        }
        for folder in ("home", "tmp"):
            (root / folder).mkdir()
        (root / "node_modules").symlink_to(CLIENTS / "node_modules")
        self.write("project/note.txt", f"The code word is {SECRET}.\n")
        self.run("git init")

    def write(self, name, text):
        path = self._root / name
        path.parent.mkdir(exist_ok=True)
        path.write_text(text.replace("http://localhost:30000", self.server.url))
        return shlex.quote(str(path))

    def run(self, script):
        """Runs shell commands in the project's folder, and returns what they print."""
        self.write("script.sh", script)
        with subprocess.Popen(
            ["bash", "-e", self._root / "script.sh"],
            cwd=self._root / "project",
            env=self._environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        ) as process:
            try:
                output, errors = process.communicate(timeout=TIMEOUT)
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)  # the client, and whatever it has started
        assert process.returncode == 0, output + errors
        return output.strip()

    def logged(self, message):
        records = (json.loads(line) for line in self.server.log if line.startswith("{"))
        return [record for record in records if record["message"] == message]

    def check_two_turns(self, route):
        """Checks that the client made two requests and no more. Returns the prompt of the second."""
        wait_until(lambda: len(self.logged("request.finished")) >= 2)
        first, second = self.logged("request.finished")
        first_prompt, second_prompt = (record["prompt"] for record in self.logged("request.received"))
        assert SECRET not in first_prompt and SECRET in second_prompt.partition("<tool_response>")[2]
        assert second["cached_tokens"] > first["prompt_tokens"] - PAGE_SIZE
        metric = self.server.metrics()
        assert metric("http_responses_total", endpoint=route) == 2
        self.server.assert_healthy()
        return second_prompt


@pytest.fixture
def workspace(tmp_path, program):
    """Returns a function that serves a model which calls the given tool, and gives a `Workspace` for its client."""
    for name in ("node", "../node_modules/.bin/codex", "../node_modules/.bin/claude"):
        program(name)  # so that no other copy on PATH can run in its place

    def start(tool, arguments):
        model = write_scripted_model(tmp_path / "model", call_then_answer(tool, arguments))
        logging = ["--log-requests", "--log-requests-level", 3, "--log-format", "json"]
        server = stack.enter_context(Server(model, "--api-key", KEY, "--page-size", PAGE_SIZE, *logging, key=KEY))
        return Workspace(tmp_path, server)

    with ExitStack() as stack:
        yield start


def test_codex_with_its_default_model(workspace):
    """Codex then sends its tools in `additional_tools`, and its shell is behind a `custom` tool with a grammar."""
    client = workspace("functions.exec", {"input": 'text(await tools.exec_command({cmd: "cat note.txt"}));'})
    client.write("home/.codex/config.toml", CODEX_CONFIG)
    assert client.run(replaced(CODEX, "--model headrace --config model_context_window=131072", "")) == ANSWER
    assert PLAN in client.check_two_turns(RESPONSES)


def test_codex_with_a_named_model(workspace):
    client = workspace("exec_command", {"cmd": "cat note.txt"})
    client.write("home/.codex/config.toml", CODEX_CONFIG)
    assert client.run(CODEX) == ANSWER
    assert PLAN in client.check_two_turns(RESPONSES)


@pytest.mark.parametrize("named", [False, True], ids=["default model", "named model"])
def test_claude_code(workspace, named):
    client = workspace("Read", {"file_path": "note.txt"})
    assert client.run(CLAUDE if named else replaced(CLAUDE, "export ANTHROPIC_MODEL", "# ")) == ANSWER
    assert PLAN in client.check_two_turns(MESSAGES)


def test_claude_code_counts_its_context(workspace):
    client = workspace("Read", {"file_path": "note.txt"})
    assert "/ 131.1k" in client.run(replaced(CLAUDE, "What does note.txt say?", "/context"))
    counted = partial(client.server.metrics(), "http_responses_total", endpoint=f"{MESSAGES}/count_tokens")
    assert counted(status_code="200") == counted()


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("route", [CHAT, RESPONSES, MESSAGES])
def test_vercel_ai_sdk(workspace, route, stream):
    source = replaced(VERCEL, "generateText", "streamText") if stream else VERCEL
    if route == CHAT:
        source = replaced(source, "provider(", "provider.chat(")
    elif route == MESSAGES:
        source = replaced(replaced(source, "createOpenAI", "createAnthropic"), "@ai-sdk/openai", "@ai-sdk/anthropic")
    client = workspace("read_file", {"path": "note.txt"})
    assert client.run(f"node {client.write('agent.mjs', source)}") == ANSWER
    client.check_two_turns(route)


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize(
    ("route", "model"),
    [
        (CHAT, '"openai:headrace"'),
        (RESPONSES, '"openai:headrace", use_responses_api=True'),
        (MESSAGES, '"anthropic:headrace"'),
    ],
)
def test_langchain(workspace, route, model, stream):
    source = replaced(LANGCHAIN, '"openai:headrace"', f"{model}, streaming=True" if stream else model)
    client = workspace("read_file", {"path": "note.txt"})
    assert client.run(f"{VARIABLES}python {client.write('agent.py', source)}") == ANSWER
    client.check_two_turns(route)


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize(("route", "provider"), [(CHAT, "openai-chat"), (RESPONSES, "openai"), (MESSAGES, "anthropic")])
def test_pydantic_ai(workspace, route, provider, stream):
    source = replaced(PYDANTIC_AI, "openai:", f"{provider}:")
    if stream:
        source = replaced(replaced(source, "run_sync", "run_stream_sync"), ".output", ".get_output()")
    client = workspace("read_file", {"path": "note.txt"})
    assert client.run(f"{VARIABLES}python {client.write('agent.py', source)}") == ANSWER
    client.check_two_turns(route)
