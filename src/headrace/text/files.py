"""Reads the small files that describe a tokenizer."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from headrace.core.errors import LaunchError
from headrace.formats.checkpoint_json import read_object
from headrace.formats.gguf.header import read_header
from headrace.formats.gguf.tokenizer import GgufTokenizer
from headrace.formats.tekken import NAMED_TOKENS, uses_tekken


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise LaunchError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise LaunchError(f"Cannot read {path}: it is not UTF-8 text.") from None


def read_tokenizer_config(folder: Path) -> dict[str, Any]:
    """Reads `tokenizer_config.json`. If that lists no added tokens, `special_tokens_map.json` overrides it."""
    if folder.is_file():  # A GGUF file takes the place of a folder.
        return GgufTokenizer(read_header(folder)).config()
    main, older = folder / "tokenizer_config.json", folder / "special_tokens_map.json"
    config = read_object(main) if main.exists() else {}
    if "added_tokens_decoder" not in config and older.exists():
        config |= read_object(older)
    return NAMED_TOKENS | config if uses_tekken(folder) else config


def read_model_type(folder: Path) -> object:
    """Returns the `model_type` in `config.json`, or None for a tokenizer that is stored without its model."""
    with suppress(LaunchError):
        return read_object(folder / "config.json").get("model_type")
    return None


def token_content(entry: object) -> str | None:
    """Returns a token's text. A config gives either the text, or an object with a `content` field."""
    content = entry.get("content") if isinstance(entry, dict) else entry
    return content if isinstance(content, str) else None


def named_tokens(config: dict[str, Any]) -> dict[str, str]:
    """Returns the text of each named special token, such as `bos_token` and `eos_token`."""
    extra = config.get("extra_special_tokens")
    entries = config | extra if isinstance(extra, dict) else config
    return {name: text for name, entry in entries.items() if name.endswith("_token") and (text := token_content(entry))}
