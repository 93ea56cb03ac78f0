"""A one-layer Llama whose weights are built so that it writes fixed replies, however long the prompt is.

A reply is a list of pieces of text, and each piece is made one token. A *cue* is a token that selects a reply when it
appears anywhere in the prompt. The attention head finds the cue, and the output layer picks the piece that both follows
the last token and belongs to the cue's reply.
"""

import json
from itertools import pairwise

import numpy as np
from safetensors.numpy import save_file
from tokenizers import AddedToken, Tokenizer

from tests.support.checkpoints import TINY_LLAMA, write_tiny_llama
from tests.support.layouts import published_shapes

START, END = "<|im_start|>", "<|im_end|>"
MARGIN = 40  # between the right logit or attention score and the next, so that sampling cannot go wrong

# The layout of Qwen3. A prompt that turns reasoning off ends with `</think>`, so a reply goes on from that piece.
TEMPLATE = """\
{% if tools %}<|im_start|>system
You can call these tools:
{% for tool in tools %}{{ tool | tojson }}
{% endfor %}Write a call as <tool_call>{"name": ..., "arguments": ...}</tool_call><|im_end|>
{% endif %}
{% for message in messages %}
{% if message.role == "tool" %}<|im_start|>user
<tool_response>{{ message.content }}</tool_response><|im_end|>
{% else %}<|im_start|>{{ message.role }}
{% if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}{{ message.content or "" }}\
{% for call in message.tool_calls or [] %}<tool_call>
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
</tool_call>{% endfor %}<|im_end|>
{% endif %}
{% endfor %}
{% if add_generation_prompt %}<|im_start|>assistant
{% if enable_thinking is false %}<think></think>{% endif %}
{% endif %}"""

SHAPE = {
    "hidden_size": 64,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "max_position_embeddings": 131072,
    "rope_theta": 1e12,  # The head's last dimension then hardly turns, so a cue is found at any distance.
    "torch_dtype": "float32",
}


def write_scripted_model(folder, replies):
    """`replies` maps each cue to its reply's pieces. If a prompt has several cues, the last one in `replies` wins.

    Every prompt has the cue `START`. A piece may be in several replies, but only once in each.
    """
    texts = list(dict.fromkeys([END, *replies, *(piece for reply in replies.values() for piece in reply)]))
    write_tiny_llama(folder, **SHAPE)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in texts if text not in (START, END)])
    tokenizer.save(str(folder / "tokenizer.json"))
    config = TINY_LLAMA | SHAPE | {"vocab_size": tokenizer.get_vocab_size()}
    (folder / "config.json").write_text(json.dumps(config))
    ids = {text: tokenizer.token_to_id(text) for text in texts}
    save_file(_weights(config, replies, ids), folder / "model.safetensors", {"format": "pt"})
    return str(folder)


def _weights(config, replies, ids):
    # The hidden state is one-hot twice over. Its first dimensions say which token this is, with 0 for any token outside
    # the script. Attention writes the winning cue into the dimensions after those.
    dimension = {text: index for index, text in enumerate(ids, 1)}
    hidden_size = config["hidden_size"]
    assert len(ids) + len(replies) < hidden_size and len(replies) <= config["head_dim"]
    weights = {name: np.zeros(shape, np.float32) for name, shape in published_shapes(config).items()}
    embedding, output = weights["model.embed_tokens.weight"], weights["lm_head.weight"]
    q, k, v, o = (weights[f"model.layers.0.self_attn.{name}_proj.weight"] for name in "qkvo")

    # These scales undo the two norms, which see one and two ones.
    weights["model.layers.0.input_layernorm.weight"][:] = (1 / hidden_size) ** 0.5
    weights["model.norm.weight"][:] = (2 / hidden_size) ** 0.5
    embedding[:, 0] = 1
    for text, token in ids.items():
        embedding[token] = np.eye(hidden_size)[dimension[text]]
    q[-1] = MARGIN * config["head_dim"] ** 0.5
    for rank, (cue, reply) in enumerate(replies.items()):
        chosen = len(ids) + 1 + rank
        k[-1, dimension[cue]] = rank + 1
        v[rank, dimension[cue]] = o[chosen, rank] = 1
        for previous, piece in pairwise([None, *reply, END]):
            output[ids[piece], [dimension.get(previous, 0), chosen]] = MARGIN
    return weights
