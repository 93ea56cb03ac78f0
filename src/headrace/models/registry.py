"""The supported architectures, by the name that `config.json` gives them."""

from collections.abc import Sequence
from typing import Final

from headrace.core.errors import LaunchError
from headrace.models.architecture import Architecture
from headrace.models.bert import Bert, BertClassifier
from headrace.models.llama import Llama
from headrace.models.qwen import Qwen2, Qwen3

FAMILIES: Final[dict[str, type[Architecture]]] = {
    "LlamaForCausalLM": Llama,
    "Qwen2ForCausalLM": Qwen2,
    "Qwen3ForCausalLM": Qwen3,
    "LlamaModel": Llama,
    "Qwen2Model": Qwen2,
    "Qwen3Model": Qwen3,
    "BertModel": Bert,
    "BertForSequenceClassification": BertClassifier,
}


def find_family(architectures: Sequence[str], model_type: str) -> tuple[str, type[Architecture]]:
    """`model_type` decides only where no architecture is listed: a classifier shares it with its base model."""
    for name, family in FAMILIES.items():
        if name in architectures or (not architectures and family.model_type == model_type):
            return name, family
    if not (architectures or model_type):
        raise LaunchError("config.json has neither architectures nor model_type")
    given = architectures[0] if architectures else model_type
    raise LaunchError(f"architecture {given!r} is not supported (supported: {', '.join(FAMILIES)})")
