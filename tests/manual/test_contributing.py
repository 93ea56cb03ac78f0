"""Puts the classes that CONTRIBUTING.md shows to work."""

from types import SimpleNamespace

import pytest

from headrace.core.errors import LaunchError
from headrace.core.list_kind import ListKind
from headrace.models.registry import FAMILIES
from tests.manual.pages import blocks
from tests.support.checkpoints import TINY_LLAMA, random_weights, write_checkpoint
from tests.support.plans import FLOAT32_SET, generate, load
from tests.support.rig import Rig, tokens


def example(class_name):
    """Runs the block that defines a class, and returns its globals."""
    (source,) = (block.text for block in blocks("CONTRIBUTING.md") if f"class {class_name}(" in block.text)
    names = {"__name__": __name__}
    exec(source, names)
    return names


def test_the_new_family_answers_as_a_qwen3_with_the_same_windows(tmp_path, monkeypatch):
    monkeypatch.setitem(FAMILIES, "SluiceForCausalLM", example("Sluice")["Sluice"])
    shape = TINY_LLAMA | {"vocab_size": 331, "num_hidden_layers": 3, "sliding_window": 21}
    sluice = shape | {"architectures": ["SluiceForCausalLM"], "model_type": "sluice"}
    qwen = shape | {"architectures": ["Qwen3ForCausalLM"], "model_type": "qwen3"}
    windows = {"use_sliding_window": True, "layer_types": ["sliding_attention"] * 2 + ["full_attention"]}

    def answer(name, config):
        folder = write_checkpoint(tmp_path / name, config, random_weights(qwen))
        return generate(load(folder, FLOAT32_SET, skip_tokenizer_init=True)[0], list(range(100)), 8)

    assert answer("sluice", sluice) == answer("windows", qwen | windows) != answer("full", qwen)
    with pytest.raises(LaunchError, match="use_alibi"):
        answer("alibi", sluice | {"use_alibi": True})


def test_the_new_plugin_runs_requests_one_after_another():
    names = example("Chain")
    names["ListKind"] = SimpleNamespace(FOLLOWING=ListKind.PD_PREALLOC)  # a list that is otherwise unused here
    rig = Rig()
    rig.scheduler.plugins.install([names["Chain"](rig.scheduler)])
    replies = [rig.submit(tokens(8, stem), new) for stem, new in enumerate((9, 5, 1))]
    rig.finish()
    assert rig.ended == replies
