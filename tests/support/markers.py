"""A tiny model whose tool and thinking markers are special tokens, as Mistral's and Llama's are."""

import json

from headrace.text.chat.parsers.tool_formats import TOOL_FORMATS
from tests.support.checkpoints import TINY_LLAMA, write_tiny_llama

MARKERS = ["<think>", "</think>", *dict.fromkeys(marker for form in TOOL_FORMATS.values() for marker in form.special)]


def write_marker_model(folder):
    first = TINY_LLAMA["vocab_size"]
    write_tiny_llama(folder, vocab_size=first + len(MARKERS))
    path = folder / "tokenizer_config.json"
    config = json.loads(path.read_text())
    for token, marker in enumerate(MARKERS, first):
        config["added_tokens_decoder"][str(token)] = {"content": marker, "special": True, "normalized": False}
    path.write_text(json.dumps(config))
    return str(folder)
