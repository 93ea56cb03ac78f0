"""A tiny model whose tool and thinking markers are special tokens, as Mistral's and Llama's are."""

import json

from tests.support.checkpoints import TINY_LLAMA, write_tiny_llama

_MARKERS = """
<think> </think> <tool_call> </tool_call> <|python_tag|> [TOOL_CALLS] [CALL_ID] [ARGS] <|python_start|> <|python_end|>
<|tool_call> <|"|> <tool_call|> <arg_key> </arg_key> <arg_value> </arg_value> <|tool_call|> <|tool_call_start|>
<|tool_call_end|> <TOOLCALL> </TOOLCALL> <\uff5ctool▁calls▁begin\uff5c> <\uff5ctool▁calls▁end\uff5c>
<\uff5ctool▁call▁begin\uff5c> <\uff5ctool▁call▁end\uff5c> <\uff5ctool▁sep\uff5c>
"""
MARKERS = _MARKERS.split()
HARMONY_MARKERS = [f"<|{name}|>" for name in ("start", "channel", "constrain", "message", "end", "call", "return")]


def write_marker_model(folder):
    first = TINY_LLAMA["vocab_size"]
    write_tiny_llama(folder, vocab_size=first + len(MARKERS))
    path = folder / "tokenizer_config.json"
    config = json.loads(path.read_text())
    for token, marker in enumerate(MARKERS, first):
        config["added_tokens_decoder"][str(token)] = {"content": marker, "special": True, "normalized": False}
    path.write_text(json.dumps(config))
    return str(folder)
