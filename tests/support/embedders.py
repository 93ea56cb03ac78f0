"""Tiny random embedding checkpoints, and transformers' output for them."""

import json

import numpy as np

from headrace.core.step import ScheduledRequest, pages_for
from tests.support.checkpoints import write_checkpoint
from tests.support.plans import run

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
MARCO = "cross-encoder/ms-marco-MiniLM-L6-v2"

# No size is a multiple of a SIMD width.
TINY_BERT = {
    "architectures": ["BertModel"],
    "model_type": "bert",
    "vocab_size": 331,
    "hidden_size": 54,
    "intermediate_size": 77,
    "num_hidden_layers": 2,
    "num_attention_heads": 3,
    "max_position_embeddings": 300,
    "type_vocab_size": 2,
}


def write_tiny_bert(folder, **overrides):
    config, rng = TINY_BERT | overrides, np.random.default_rng(0)
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    tables = {"word": config["vocab_size"], "position": config["max_position_embeddings"], "token_type": 2}
    modules = {"embeddings.LayerNorm": (hidden,), "pooler.dense": (hidden, hidden)}
    for index in range(config["num_hidden_layers"]):
        layer = {f"attention.self.{name}": (hidden, hidden) for name in ("query", "key", "value")}
        layer |= {"attention.output.dense": (hidden, hidden), "attention.output.LayerNorm": (hidden,)}
        layer |= {"intermediate.dense": (inner, hidden), "output.dense": (hidden, inner), "output.LayerNorm": (hidden,)}
        modules |= {f"encoder.layer.{index}.{name}": shape for name, shape in layer.items()}
    root = "bert." if "id2label" in config else ""
    modules = {root + name: shape for name, shape in modules.items()}
    if root:
        modules["classifier"] = (len(config["id2label"]), hidden)
    weights = {f"{root}embeddings.{name}_embeddings.weight": rng.normal(size=(n, hidden)) for name, n in tables.items()}
    for name, shape in modules.items():
        values = rng.normal(size=shape)
        weights[f"{name}.weight"] = 1 + values / 4 if len(shape) == 1 else values * 1.5 / shape[1] ** 0.5
        weights[f"{name}.bias"] = rng.normal(size=shape[0]) / 2
    return write_checkpoint(folder, config, {name: values.astype(np.float16) for name, values in weights.items()})


def write_modules(folder, pooling, *later, files=None):
    """Adds the sentence-transformers files. `later` names the modules that follow the pooling."""
    kinds = {"Transformer": "", "Pooling": "1_Pooling"} | {kind: f"2_{kind}" for kind in later}
    modules = [{"path": path, "type": f"sentence_transformers.models.{kind}"} for kind, path in kinds.items()]
    (folder / "1_Pooling").mkdir(parents=True, exist_ok=True)
    for name, document in ({"modules.json": modules, "1_Pooling/config.json": pooling} | (files or {})).items():
        (folder / name).write_text(json.dumps(document))
    return folder


def embed(runner, inputs, first_allocation=0):
    """Runs one step over `(ids, types)` inputs, on scattered pages, and returns their vectors."""
    pages, scheduled_reqs = (page * 37 % 128 for page in range(first_allocation, first_allocation + 128)), []
    for batch_slot, (ids, types) in enumerate(inputs):
        table = [next(pages) for _ in range(pages_for(len(ids)))]
        scheduled_reqs.append(
            ScheduledRequest(
                batch_slot, first_allocation + batch_slot, 0, ids, (table,), None, token_types=tuple(types)
            )
        )
    result = run(runner, *scheduled_reqs)
    assert not result.errors
    return [np.frombuffer(result.embeddings[index], np.float32) for index in range(len(inputs))]


def outputs_of(folder, inputs, classifier=False):
    """Returns transformers' float32 last hidden states for each `(ids, types)`, or a classifier's logits."""
    import torch
    from transformers import AutoModel, AutoModelForSequenceClassification

    model = (AutoModelForSequenceClassification if classifier else AutoModel).from_pretrained(
        folder, dtype=torch.float32
    )
    with torch.inference_mode():
        return [
            model(torch.tensor([ids]), **({"token_type_ids": torch.tensor([types])} if types else {}))[0][0].numpy()
            for ids, types in inputs
        ]
