"""Maps each value of `general.architecture` in a GGUF file to the class that reads such a file."""

from typing import Any, Final

from headrace.core.errors import LaunchError
from headrace.formats.gguf.header import GgufHeader, unsupported
from headrace.formats.gguf.vocabulary import read_vocabulary
from headrace.models.loading.gguf.families import (
    bert,
    deepseek,
    gemma,
    gemma4,
    glm,
    gpt_oss,
    granite,
    lfm2,
    llama,
    nemotron_h,
    olmo,
    phi,
    qwen,
    qwen3_5,
)
from headrace.models.loading.gguf.family import GgufFamily
from headrace.models.loading.gguf.raw_tensors import read_raw_tensors

GGUF_FAMILIES: Final[dict[str, type[GgufFamily]]] = {
    "llama": llama.Llama,
    "mistral3": llama.Mistral3,
    "smollm3": llama.SmolLm3,
    "qwen2": qwen.Qwen2,
    "qwen2vl": qwen.Qwen2Vl,
    "qwen3": qwen.Qwen3,
    "qwen3moe": qwen.Qwen3Moe,
    "qwen3vl": qwen.Qwen3Vl,
    "qwen3vlmoe": qwen.Qwen3VlMoe,
    "qwen3next": qwen3_5.Qwen3Next,
    "qwen35": qwen3_5.Qwen35,
    "qwen35moe": qwen3_5.Qwen35Moe,
    "gemma2": gemma.Gemma2,
    "gemma3": gemma.Gemma3,
    "gemma4": gemma4.Gemma4,
    "phi3": phi.Phi3,
    "gpt-oss": gpt_oss.GptOss,
    "deepseek2": deepseek.DeepseekV3,
    "deepseek32": deepseek.DeepseekV32,
    "olmo2": olmo.Olmo2,
    "chatglm": glm.Glm,
    "glm4": glm.Glm4,
    "glm4moe": glm.Glm4Moe,
    "granite": granite.Granite,
    "granitemoe": granite.Granite,
    "granitehybrid": granite.Granite,
    "lfm2": lfm2.Lfm2,
    "lfm2moe": lfm2.Lfm2Moe,
    "nemotron_h": nemotron_h.NemotronH,
    "nemotron_h_moe": nemotron_h.NemotronH,
    "bert": bert.Bert,
    "nomic-bert": bert.NomicBert,
    "modern-bert": bert.ModernBert,
}

# Ollama has a converter of its own for some families. Only its files have these architectures, or these keys.
_OLLAMA_ARCHITECTURES: Final = ("gptoss", "qwen25vl", "glm4moelite")
_OLLAMA_KEYS: Final = ("vision.block_count", "mm.tokens_per_image", "rope.global.freq_base", "ssm.v_head_reordered")

_SAMPLING: Final = {
    "temp": "temperature",
    "top_p": "top_p",
    "top_k": "top_k",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}


def open_family(header: GgufHeader) -> GgufFamily:
    """Checks the metadata and the tensor list of a model's file, or of its first part and all the others."""
    file_type, name = header.fields.get("general.type", "model"), str(header.fields.get("general.architecture"))
    if file_type != "model":
        raise unsupported(header.path, f"general.type {file_type!r:.80}", "model")
    has_ollama_key = any(f"{name}.{key}" in header.fields for key in _OLLAMA_KEYS)
    if name in _OLLAMA_ARCHITECTURES or (name in GGUF_FAMILIES and has_ollama_key):
        raise LaunchError(
            f"{header.path} is in Ollama's own layout for {name}, which is not supported; "
            "use a GGUF file that llama.cpp converted, such as one from the Hugging Face hub"
        )
    if name not in GGUF_FAMILIES:
        raise unsupported(header.path, f"general.architecture {name!r:.80}", ", ".join(GGUF_FAMILIES))
    return GGUF_FAMILIES[name](header, read_raw_tensors(header))


def generation_fields(header: GgufHeader) -> dict[str, Any]:
    """Returns the fields of `generation_config.json`."""
    sampling = header.under("general.sampling.")
    defaults = {name: sampling[key] for key, name in _SAMPLING.items() if key in sampling}
    return read_vocabulary(header).generation_config | defaults
