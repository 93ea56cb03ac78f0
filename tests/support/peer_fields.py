"""The request fields of SGLang, vLLM and llama-server."""

import json
import tomllib
from pathlib import Path


def peer_fields():
    """Each field's default, by route and then by peer."""
    routes = tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))
    return {route: {peer: _defaults(text) for peer, text in peers.items()} for route, peers in routes.items()}


def _defaults(text):
    words = (word.partition("=") for word in text.split())
    return {name: json.loads(default or "null") for name, _, default in words}
