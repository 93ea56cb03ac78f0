import os
import re
import subprocess

import pytest

from headrace.cli.main import main
from headrace.clients.chat.commands import COMMANDS
from headrace.clients.chat.conversation import ChatHistory
from headrace.clients.remote import Remote
from tests.cli.terminal.rig import HEADRACE, KEY, Terminal, chunk, echo, run
from tests.support.server import Server, wait_until

ENDLESS = "/set ignore_eos true"


def contents(body):
    return [message["content"] for message in body["messages"]]


def test_turns_commands_and_editing(mock):
    with Terminal("chat", mock.url + "/v1", "--system", "Be brief.", "--temperature", 0, "--seed", 3) as terminal:
        assert "Chatting with mock" in terminal.until(">>> ")
        assert re.search(r"You said one\r\n.*7 tokens in, 2 out; first after", terminal.say("ne\x01o"))
        terminal.say("twö\\\rlines")
        assert mock.bodies[-1] == {
            "model": "mock",
            "temperature": 0,
            "seed": 3,
            "stream": True,
            "stream_options": {"include_usage": True},
            "messages": [
                {"role": "system", "content": "Be brief."},
                {"role": "user", "content": "one"},
                {"role": "assistant", "content": "You said one"},
                {"role": "user", "content": "twö\nlines"},
            ],
        }
        for line in ("/undo", "/system", "/set seed", '/set stop ["a b"]', "", "/retry"):
            terminal.say(line)
        assert (contents(mock.bodies[-1]), mock.bodies[-1]["stop"], len(mock.bodies)) == (["one"], ["a b"], 3)
        assert "seed" not in mock.bodies[-1]

        assert "/nope is not a command" in terminal.say("/nope")
        assert "sets `stream` itself" in terminal.say("/set stream false")
        terminal.say("/clear")
        assert "nothing to retry" in terminal.say("/retry")
        for line in ("//clear", "/usr/bin is what?", "\x1b[A"):
            terminal.say(line)
        assert contents(mock.bodies[-1])[::2] == ["/clear", "/usr/bin is what?", "/usr/bin is what?"]
        assert terminal.leave() == 0


def test_a_models_text_stays_text_and_its_reasoning_stays_apart(mock):
    hostile = "\x1b]0;title\x07\x1b[2J\x9b31m\rover\x08[bold red]x[/] :smile: 👩\u200d🔬"
    harmless = "\ufffd]0;title\ufffd\ufffd[2J\ufffd31mover\ufffd[bold red]x[/] :smile: 👩\u200d🔬"
    mock.answer = lambda _: (200, [chunk(reasoning_content="Hm " + hostile), chunk("stop", content="\n\n" + hostile)])
    with Terminal("chat", mock.url) as terminal:
        terminal.until(">>> ")
        shown = re.sub(r"\x1b\[[\d;]*m", "", terminal.say("Hi"))
        assert f"Thinking:\r\nHm {harmless}\r\n\r\n{harmless}\r\n" in shown
        mock.answer = lambda _: (500, {"error": {"message": hostile}})
        shown = terminal.say("Again")
        assert "[bold red]x[/]" in shown
        assert not re.search(r"\x1b\]|\x1b\[2J|[\x07\x9b]", shown)
        assert contents(mock.bodies[-1]) == ["Hi", "\n\n" + hostile, "Again"]


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        (None, "The connection to .* broke"),
        ((200, [chunk()]), "ended the answer before it was finished"),
        ((200, [{"error": {"message": "It is shutting down."}}]), "ended the answer: It is shutting down"),
        ((200, "<html>"), "does not answer in OpenAI's format"),
        ((503, "Wrong key: " + KEY), r"answered 503: Wrong key: \*\*\*"),
    ],
)
def test_a_pipe_gets_answers_alone_and_goes_on_after_a_failure(mock, reply, message):
    mock.answer = lambda body: reply if len(mock.bodies) == 2 else echo(body)
    done = run("chat", mock.url, "--api-key", KEY, input="\ufeffone\r\n\r\ntwo\r\n/retry".encode())
    assert (done.returncode, done.stdout) == (1, b"You said one\nYou said two\n")
    assert re.fullmatch(f".*{message}.*\n/retry asks again.\n", done.stderr.decode())
    assert contents(mock.bodies[-1]) == ["one", "You said one", "two"]


def test_once_sends_the_whole_input(mock):
    mock.answer = lambda _: (200, [chunk(reasoning="Hm"), chunk("stop", content="Yes")])
    done = run("chat", mock.url, "--once", "--model", "other", input=b"/clear\n\nb\n")
    assert (done.returncode, done.stdout, done.stderr) == (0, b"Yes\n", b"Thinking:\nHm\n\n")
    assert [(body["model"], contents(body)) for body in mock.bodies] == [("other", ["/clear\n\nb"])]


def test_a_server_that_counts_no_tokens(mock):
    usage = {"usage": {"prompt_tokens": None, "completion_tokens": None}}
    mock.answer = lambda _: (200, [chunk("length", content="Yes") | usage])
    done = run("chat", mock.url, "--max-tokens", 1, input=b"Hi")
    assert (done.returncode, done.stdout, b"cut at its limit of 1 " in done.stderr) == (0, b"Yes\n", True)


@pytest.mark.parametrize(
    ("typed", "value"),
    [
        ("x .5", 0.5),
        ("x=0", 0),
        ("x = 2", 2),
        ("x\t1", 1),
        ("x True", True),
        ("x ['\\n', 'a b']", ["\n", "a b"]),
        ("x '\\d'", "\\d"),
        ('x "=="', "=="),
        *((f"x {text}", text) for text in ("none", "a=b", "[a-z]+", "###", "...", "{1}", "1e999", "'\\ud800'", "\0")),
    ],
)
def test_a_field_is_set_as_people_type_it(typed, value):
    conversation = ChatHistory("", {})
    COMMANDS["/set"](conversation, typed)
    assert conversation.fields == {"x": value}


def test_an_overflow_gets_only_the_advice_that_can_help(mock):
    full = 400, {"error": {"message": "Too long.", "code": "context_length_exceeded"}}
    mock.answer = lambda body: full if contents(body)[-1] == "long" else echo(body)
    done = run("chat", mock.url, "--max-tokens", 99, input=b"long\n/set max_tokens\nlong\nHi\nlong\n/?")
    limited, alone, after_a_turn = re.findall("Too long.\n(.*)", done.stderr.decode())
    assert ("/set max_tokens" in limited, "/trim" in limited) == (True, False)
    assert alone.startswith("Shorten the message")
    assert after_a_turn.startswith("/trim")
    assert (b"/undo " in done.stderr, len(mock.bodies)) == (True, 4)


@pytest.mark.parametrize("flag", ["--system", "--model", "--reasoning-effort"])
def test_an_argument_that_is_not_text(mock, capsys, flag):
    assert main(["chat", mock.url, flag, os.fsdecode(b"caf\xe9")]) == 1
    assert f"{flag}: must be UTF-8 text" in capsys.readouterr().err


@pytest.mark.parametrize("base", ["http://127.0.0.1:8", "http://v1", "https://[::1]/v1/proxy"])
@pytest.mark.parametrize("route", ["", "/", "/v1/", "/v1/chat/completions", "/v1/models/"])
def test_a_url_may_end_in_a_route(base, route):
    assert Remote(base + route).url == base


def test_a_wrong_key_is_told_from_none(server, capsys):
    assert main(["chat", server.url, "--api-key", "wrong"]) == 1
    assert "it refuses this key" in capsys.readouterr().err


def test_a_closed_input_is_named(mock, capsys, monkeypatch):
    monkeypatch.setattr("sys.stdin", None)
    assert main(["chat", mock.url]) == 1
    assert "standard input is closed" in capsys.readouterr().err


def test_a_reader_that_leaves_ends_the_chat_quietly(mock):
    reading, writing = os.pipe()
    os.close(reading)
    done = subprocess.run([*HEADRACE, "chat", mock.url], input=b"Hi\n", stdout=writing, stderr=subprocess.PIPE)
    os.close(writing)
    assert (done.returncode, done.stderr) == (141, b"")


def test_ctrl_c_aborts_the_request_and_a_dead_server_keeps_the_chat(tiny_model):
    with Server(tiny_model, "--api-key", KEY, key=KEY) as server:
        refused = run("chat", server.url, input=b"Hi\n")
        assert (refused.returncode, b"401" in refused.stderr, b"--api-key" in refused.stderr) == (1, True, True)
        with Terminal("chat", server.url, "--max-tokens", 3, HEADRACE_API_KEY=KEY) as terminal:
            terminal.until(">>> ")
            server.post("/pause_generation", {"mode": "in_place"})  # so that the answer cannot end first
            terminal.type("Hi\r")
            wait_until(lambda: server.load()["num_waiting_reqs"] == 1)
            terminal.type("\x03")
            terminal.until(r"\^C.*>>> ")
            wait_until(lambda: server.load()["num_waiting_reqs"] == 0)
            server.post("/continue_generation", {})
            assert "cut at its limit of 3 tokens" in terminal.say("/retry")

            server.process.kill()
            server.wait()
            assert f"Cannot connect to {server.url}" in terminal.say("Still there?")
            assert "Turns kept: 0 of 1" in terminal.say("/trim")
            assert terminal.leave() == 0


def test_a_loaded_model_survives_ctrl_c_and_a_full_context(tiny_model):
    flags = "--max-running-requests", 1, "--max-queued-requests", 0, "--context-length", 4096
    with Terminal("chat", tiny_model, *flags, "--temperature", 0) as terminal:
        terminal.until(">>> ")
        terminal.say(ENDLESS)
        terminal.type("Hi\r")
        terminal.until(r"Hi\r\n.{40}")
        terminal.type("\x03")
        assert "tokens in" not in terminal.until(">>> ")
        terminal.say("/set max_tokens 4")
        assert "4 out" in terminal.say("More")  # with the first request still running, the queue would refuse it

        terminal.say("/set max_tokens 4040")
        terminal.say("/set min_tokens 4040")
        assert re.search("maximum context length is 4096.*/trim", terminal.say("Yet more"), re.DOTALL)
        terminal.say("/trim")
        terminal.say("/set min_tokens")
        terminal.say("/set max_tokens 4")
        assert "4 out" in terminal.say("/retry")
        assert terminal.leave() == 0
