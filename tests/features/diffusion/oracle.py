"""A dLLM on Transformers: every denoising step runs the whole text, with no KV cache, under an explicit mask."""

import json

import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM

from tests.support.diffusion import MASK

_RELATIVES = {"sdar": "qwen3", "sdar_moe": "qwen3_moe", "llada2_moe": "glm4_moe"}
_GLM_NAMES = {
    "word_embeddings": "embed_tokens", ".attention.": ".self_attn.", ".dense.": ".o_proj.", "query_layernorm": "q_norm",
    "key_layernorm": "k_norm", "expert_bias": "e_score_correction_bias",
}  # fmt: skip


def load_relative(folder):
    """Loads the checkpoint into the Transformers architecture that differs from it only in the attention mask."""
    fields, weights = json.loads((folder / "config.json").read_text()), load_file(folder / "model.safetensors")
    family = fields.pop("model_type")
    if family == "llada2_moe":
        fields |= {"n_routed_experts": fields["num_experts"], "n_shared_experts": fields["num_shared_experts"]}
        fields |= {"attention_bias": fields["use_qkv_bias"], "sliding_window": None}
        weights = dict(_as_glm(weights, fields))
    config = AutoConfig.for_model(_RELATIVES[family], **fields)
    model, report = AutoModelForCausalLM._model_mapping[type(config)].from_pretrained(
        None,
        config=config,
        state_dict=weights,
        dtype=torch.float32,
        attn_implementation="eager",
        experts_implementation="eager",
        output_loading_info=True,
    )
    assert not report["missing_keys"] and not report["unexpected_keys"]
    return model


def _as_glm(weights, fields):
    rows = [fields["head_dim"] * fields[f"num_{kind}_heads"] for kind in ("attention", "key_value", "key_value")]
    for name, values in weights.items():
        for published, glm in _GLM_NAMES.items():
            name = name.replace(published, glm)
        if "query_key_value" in name:
            names = (name.replace("query_key_value", f"{part}_proj") for part in "qkv")
            yield from zip(names, values.split(rows), strict=True)
        else:
            yield name, values


@torch.no_grad()
def block_logits(model, text, block):
    """Returns the logits of the text's last block."""
    blocks = torch.arange(len(text)) // block
    mask = torch.where(blocks[None, :] <= blocks[:, None], 0.0, -torch.inf)
    logits = model(torch.tensor([text]), attention_mask=mask[None, None], use_cache=False).logits[0]
    return logits[(len(text) - 1) // block * block :]


def diffuse(model, prompt, new, block, threshold, edit_threshold=None, max_post_edit_steps=0, penalty_lambda=0.0):
    """Returns the output, and for each denoising step its block and the logprobs of its open positions."""
    text, steps = list(prompt), []
    while len(text) < len(prompt) + new:
        start, given = len(text) // block * block, len(text) % block
        block_state = torch.tensor(text[start:] + [MASK] * (block - given))
        free, edits_left = torch.arange(block) >= given, max_post_edit_steps
        while (masked := free & (block_state == MASK)).any() or edits_left:
            edits_left -= not masked.any()
            logits = block_logits(model, text[:start] + block_state.tolist(), block)
            logits[torch.arange(1, block), block_state[:-1]] -= penalty_lambda
            logits[:, MASK] = -torch.inf
            steps.append((block_state.tolist(), logits.log_softmax(-1)[masked if edit_threshold is None else free]))
            confidence, best = logits.softmax(-1).max(-1)
            kept = masked & (confidence > threshold)
            if masked.any() and not kept.any():
                kept[(confidence * masked).argmax()] = True
            if edit_threshold is not None:
                kept |= free & ~masked & (best != block_state) & (confidence > edit_threshold)
            if not kept.any():
                break
            block_state = torch.where(kept, best, block_state)
        text[start:] = block_state.tolist()
    return text[len(prompt) :][:new], steps
