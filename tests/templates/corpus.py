"""The published chat templates that llama.cpp's source collects. `make bench` unpacks the same source."""

from functools import cache

from benchmarks.peer import llama_cpp_source
from headrace.text.chat.template import ChatTemplate

FOLDER = llama_cpp_source() / "models" / "templates"
NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja"))
SPECIAL_TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}


def source(name):
    return (FOLDER / f"{name}.jinja").read_text()


@cache
def load(name):
    return ChatTemplate({"default": source(name)}, SPECIAL_TOKENS)
