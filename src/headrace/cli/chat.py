"""`headrace chat`."""

from typing import Final

from headrace.cli.parser import text, within
from headrace.cli.target import TargetParser

_FIELDS: Final = ("model", "temperature", "top_p", "top_k", "max_tokens", "seed", "reasoning_effort")


def chat(words: list[str]) -> int:
    parser = TargetParser("chat", "[flags]", "Chats with a model that it loads, or with a running server.")
    add = parser.add_argument
    add("--system", type=text, metavar="TEXT", help="the system prompt")
    add("--once", action="store_true", help="send all of the standard input as one message, and leave")
    model = "the model to ask for (the first that it lists)"
    parser.with_url.add_argument("--model", type=text, metavar="NAME", help=model)

    add = parser.add_argument_group("sampling (the model's defaults)").add_argument
    add("--temperature", type=within(float, 0, 100), metavar="X", help="0 takes the likeliest token")
    add("--top-p", type=within(float, 0, 1), metavar="X", help="draw from the likeliest tokens that add up to this")
    add("--top-k", type=int, metavar="N", help="draw from this many of the likeliest tokens")
    add("--max-tokens", type=within(int, 1, 10**9), metavar="N", help="in each answer (all that the context leaves)")
    add("--seed", type=int, metavar="N", help="makes the answers repeatable")
    add("--reasoning-effort", type=text, metavar="LEVEL", help="for a model that thinks; `none` turns that off")
    own, target = parser.read(words)

    from headrace.clients.chat.conversation import Conversation
    from headrace.clients.chat.session import run_chat

    fields = {name: value for name in _FIELDS if (value := getattr(own, name, None)) is not None}
    return 0 if run_chat(target, Conversation(own.system or "", fields), own.once) else 1
