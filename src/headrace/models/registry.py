"""Maps each name in the `architectures` list of `config.json` to the model family that implements it."""

from collections.abc import Sequence
from typing import Final

from headrace.core.errors import LaunchError
from headrace.models.architecture import Architecture
from headrace.models.families.bert import (
    Bert,
    BertClassifier,
    Roberta,
    RobertaClassifier,
    XlmRoberta,
    XlmRobertaClassifier,
)
from headrace.models.families.chatglm import ChatGlm
from headrace.models.families.deepseek import DeepseekV3, DeepseekV32
from headrace.models.families.gemma import Gemma2, Gemma3
from headrace.models.families.gemma3_vl import Gemma3Multimodal
from headrace.models.families.gemma4 import Gemma4, Gemma4Unified
from headrace.models.families.gemma4_vl import Gemma4Multimodal, Gemma4UnifiedMultimodal
from headrace.models.families.glm import Glm, Glm4, Glm4Moe
from headrace.models.families.gpt_oss import GptOss
from headrace.models.families.granite import Granite, GraniteMoe
from headrace.models.families.granite_hybrid import GraniteHybrid
from headrace.models.families.lfm2 import Lfm2, Lfm2Moe
from headrace.models.families.llada2 import Llada2
from headrace.models.families.llama import Llama
from headrace.models.families.ministral3 import Ministral3, Mistral3
from headrace.models.families.mistral import Mistral, Mixtral
from headrace.models.families.modernbert import ModernBert, ModernBertClassifier
from headrace.models.families.mpnet import Mpnet
from headrace.models.families.nemotron_h import NemotronH
from headrace.models.families.nomic_bert import NomicBert
from headrace.models.families.olmo import Olmo2
from headrace.models.families.phi import Phi3
from headrace.models.families.qwen import Qwen2, Qwen3, Qwen3Classifier, Qwen3Moe
from headrace.models.families.qwen2_5_vl import Qwen2Vl, Qwen25Vl
from headrace.models.families.qwen3_5 import Qwen3Next, Qwen35, Qwen35Moe
from headrace.models.families.qwen3_5_vl import Qwen35Vl, Qwen35VlMoe
from headrace.models.families.qwen3_vl import Qwen3Vl, Qwen3VlMoe
from headrace.models.families.sdar import Sdar, SdarMoe
from headrace.models.families.smollm3 import SmolLm3
from headrace.models.families.smolvlm import Idefics3, SmolVlm
from headrace.models.families.unlimited_ocr import UnlimitedOcr

FAMILIES: Final[dict[str, type[Architecture]]] = {
    "LlamaForCausalLM": Llama,
    "Qwen2ForCausalLM": Qwen2,
    "Qwen3ForCausalLM": Qwen3,
    "Qwen3MoeForCausalLM": Qwen3Moe,
    "Qwen3NextForCausalLM": Qwen3Next,
    "Qwen3_5ForConditionalGeneration": Qwen35Vl,
    "Qwen3_5ForCausalLM": Qwen35,
    "Qwen3_5MoeForConditionalGeneration": Qwen35VlMoe,
    "Qwen3_5MoeForCausalLM": Qwen35Moe,
    "MistralForCausalLM": Mistral,
    "MinistralForCausalLM": Mistral,
    "Ministral3ForCausalLM": Ministral3,
    "Mistral3ForConditionalGeneration": Mistral3,
    "MixtralForCausalLM": Mixtral,
    "Gemma2ForCausalLM": Gemma2,
    "Gemma3ForCausalLM": Gemma3,
    "Gemma3ForConditionalGeneration": Gemma3Multimodal,
    "Gemma4ForCausalLM": Gemma4,
    "Gemma4ForConditionalGeneration": Gemma4Multimodal,
    "Gemma4UnifiedForCausalLM": Gemma4Unified,
    "Gemma4UnifiedForConditionalGeneration": Gemma4UnifiedMultimodal,
    "Phi3ForCausalLM": Phi3,
    "SmolLM3ForCausalLM": SmolLm3,
    "Olmo2ForCausalLM": Olmo2,
    "GraniteForCausalLM": Granite,
    "GraniteMoeForCausalLM": GraniteMoe,
    "GlmForCausalLM": Glm,
    "ChatGLMModel": ChatGlm,
    "ChatGLMForConditionalGeneration": ChatGlm,
    "Glm4ForCausalLM": Glm4,
    "Glm4MoeForCausalLM": Glm4Moe,
    "GptOssForCausalLM": GptOss,
    "DeepseekV3ForCausalLM": DeepseekV3,
    "DeepseekV32ForCausalLM": DeepseekV32,
    "GraniteMoeHybridForCausalLM": GraniteHybrid,
    "NemotronHForCausalLM": NemotronH,
    "Lfm2ForCausalLM": Lfm2,
    "Lfm2MoeForCausalLM": Lfm2Moe,
    "SDARForCausalLM": Sdar,
    "SDARMoeForCausalLM": SdarMoe,
    "LLaDA2MoeModelLM": Llada2,
    "Idefics3ForConditionalGeneration": Idefics3,
    "SmolVLMForConditionalGeneration": SmolVlm,
    "Qwen2VLForConditionalGeneration": Qwen2Vl,
    "Qwen2_5_VLForConditionalGeneration": Qwen25Vl,
    "Qwen3VLForConditionalGeneration": Qwen3Vl,
    "Qwen3VLMoeForConditionalGeneration": Qwen3VlMoe,
    "UnlimitedOcrForConditionalGeneration": UnlimitedOcr,
    "UnlimitedOCRForCausalLM": UnlimitedOcr,
    "LlamaModel": Llama,
    "Qwen2Model": Qwen2,
    "Qwen3Model": Qwen3,
    "Qwen3ForSequenceClassification": Qwen3Classifier,
    "MistralModel": Mistral,
    "BertModel": Bert,
    "BertForSequenceClassification": BertClassifier,
    "RobertaModel": Roberta,
    "RobertaForMaskedLM": Roberta,
    "RobertaForSequenceClassification": RobertaClassifier,
    "XLMRobertaModel": XlmRoberta,
    "XLMRobertaForMaskedLM": XlmRoberta,
    "XLMRobertaForSequenceClassification": XlmRobertaClassifier,
    "MPNetModel": Mpnet,
    "MPNetForMaskedLM": Mpnet,
    "ModernBertModel": ModernBert,
    "ModernBertForMaskedLM": ModernBert,
    "ModernBertForSequenceClassification": ModernBertClassifier,
    "NomicBertModel": NomicBert,
}


def find_family(architectures: Sequence[str], model_type: str) -> tuple[str, type[Architecture]]:
    """Returns the architecture's name and class.

    `model_type` is used only if `architectures` is empty, because it does not tell a classifier from its base model.
    """
    for name, family in FAMILIES.items():
        if name in architectures or (not architectures and family.model_type == model_type):
            return name, family
    if not (architectures or model_type):
        raise LaunchError("config.json has neither architectures nor model_type")
    given = architectures[0] if architectures else model_type
    if given == "UnlimitedOCRV2ForCausalLM":
        raise LaunchError(f"architecture {given!r} is Unlimited-OCR version 2, which is not supported; version 1 is")
    raise LaunchError(f"architecture {given!r} is not supported (supported: {', '.join(FAMILIES)})")
