"""The `headrace chat` command: an interactive chat in the terminal."""

from typing import Final

from headrace.cli.parser import in_range, text_arg
from headrace.cli.target import TargetParser

# These flags are sent in each request's body, under the same names.
_FIELDS: Final = ("model", "temperature", "top_p", "top_k", "max_tokens", "seed", "reasoning_effort")


def chat(argv: list[str]) -> int:
    parser = TargetParser("chat", "[flags]", "Loads a model and chats with it, or chats with a running server.")
    add = parser.add_argument
    add("--system", type=text_arg, metavar="TEXT", help="the system prompt")
    add("--once", action="store_true", help="send all of the standard input as one message, and exit")
    model_help = "the model to ask for (default: the server's first)"
    parser.with_url.add_argument("--model", type=text_arg, metavar="NAME", help=model_help)

    add = parser.add_argument_group("sampling (default: the model's settings)").add_argument
    add("--temperature", type=in_range(float, 0, 100), metavar="X", help="0 takes the likeliest token")
    add("--top-p", type=in_range(float, 0, 1), metavar="X", help="sample from the likeliest tokens that add up to this")
    add("--top-k", type=int, metavar="N", help="sample from this many of the likeliest tokens")
    add(
        "--max-tokens",
        type=in_range(int, 1, 10**9),
        metavar="N",
        help="maximum tokens per answer (default: the rest of the context)",
    )
    add("--seed", type=int, metavar="N", help="makes the answers repeatable")
    add("--reasoning-effort", type=text_arg, metavar="LEVEL", help="for a reasoning model; `none` turns reasoning off")
    parsed, target = parser.read(argv)

    from headrace.clients.chat.conversation import ChatHistory
    from headrace.clients.chat.session import run_chat

    fields = {name: value for name in _FIELDS if (value := getattr(parsed, name, None)) is not None}
    return 0 if run_chat(target, ChatHistory(parsed.system or "", fields), parsed.once) else 1
