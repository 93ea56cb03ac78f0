"""SGLang's environment variables that change results. Each is either supported or stops the launch."""

import os
from typing import Final

from headrace.core.errors import LaunchError

DETERMINISTIC: Final = "SGLANG_ENABLE_DETERMINISTIC_INFERENCE"
MAX_NEW_TOKENS_LIMIT: Final = "SGLANG_MAX_NEW_TOKENS_LIMIT"

_ON: Final = ("1", "true", "yes", "y", "on")
_OFF: Final = ("0", "false", "no", "n", "off")

# These variables stop the launch, unless they are blank or have one of the listed no-op values.
UNSUPPORTED: Final[dict[str, tuple[str, ...]]] = {
    # Logprobs and sampling
    "SGLANG_RETURN_ORIGINAL_LOGPROB": _OFF,
    "SGLANG_SANITIZE_NAN_LOGITS": _OFF,
    "SGLANG_SIMULATE_ACC_LEN": ("-1", "-1.0", "0"),
    # Reasoning and tools
    "SGLANG_DEFAULT_THINKING": _OFF,
    "SGLANG_MAX_THINK_TOKENS": ("-1",),
    "SGLANG_DSV4_REASONING_EFFORT": (),
    "SGLANG_DSV41_REASONING_EFFORT": (),
    "SGLANG_INKLING_DEFAULT_REASONING_EFFORT": ("0.9",),
    "SGLANG_FORWARD_UNKNOWN_TOOLS": _OFF,
    "SGLANG_TOOL_STRICT_LEVEL": ("0",),
    # Requests
    "SGLANG_ENABLE_REQUEST_HEADER_OVERRIDES": _OFF,
    "SGLANG_IMAGE_MAX_PIXELS": ("12845056",),
    "SGLANG_RESIZE_RESAMPLE": (),
    # The model
    "SGLANG_USE_MODELSCOPE": _OFF,
    "SGLANG_EMBEDDINGS_SPARSE_HEAD": (),
    "SGLANG_INT4_WEIGHT": _OFF,
    "SGLANG_CPU_QUANTIZATION": _OFF,
    "SGLANG_SIMULATE_UNIFORM_EXPERTS": _OFF,
    "SGLANG_SIMULATE_ROUND_ROBIN_EXPERTS": _OFF,
    "SGLANG_EXTERNAL_MODEL_PACKAGE": (),
    "SGLANG_EXTERNAL_MM_MODEL_ARCH": (),
    "SGLANG_EXTERNAL_MM_PROCESSOR_PACKAGE": (),
    "SGLANG_PLUGINS": (),
}


def refuse_unsupported() -> None:
    for name, neutral in UNSUPPORTED.items():
        if _read(name) not in ("", *neutral):
            raise LaunchError(f"The variable {name} asks for something that Headrace does not support. Unset it.")


def is_on(name: str) -> bool:
    if (text := _read(name)) not in ("", *_ON, *_OFF):
        raise LaunchError(f"{name} cannot be {text!r}. Give 1 or 0, or unset it.")
    return text in _ON


def max_new_tokens_limit() -> int | None:
    """Returns the cap on new tokens, or None. As in SGLang, zero or less means no cap."""
    text = _read(MAX_NEW_TOKENS_LIMIT)
    try:
        return max(int(text or 0), 0) or None
    except ValueError:
        raise LaunchError(f"{MAX_NEW_TOKENS_LIMIT} cannot be {text!r}. Give a number of tokens, or unset it.") from None


def _read(name: str) -> str:
    return os.environ.get(name, "").strip().lower()
