"""What is accepted, and how the rest is refused."""

import dataclasses
import json
from pathlib import Path

import numpy as np
import peft
import pytest

from headrace.core.errors import HeadraceError
from headrace.features.lora import config
from tests.features.lora.cases import PROMPT, write_base
from tests.support.adapters import Adapted, adapter_weights, set_slot, write_adapter
from tests.support.plans import generate, load

AT = "base_model.model.model."
LAST = f"{AT}layers.1.mlp.down_proj.lora_B.weight"


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return write_base(tmp_path_factory.mktemp("base"))


@pytest.fixture(scope="module")
def model(base):
    return load(base, max_lora_rank=8)[0]


def logprobs(model, slot):
    return generate(Adapted(model, slot), PROMPT[:3], 1)


@pytest.fixture
def refusal(tmp_path, base, model):
    """Gives the message for a path, having checked that the slot is as it was."""

    def refusal(path):
        set_slot(model, 1, write_adapter(tmp_path / "good", base, seed=1))
        before = logprobs(model, 1)
        with pytest.raises(HeadraceError) as caught:
            set_slot(model, 1, path)
        assert logprobs(model, 1) == before
        return str(caught.value)

    return refusal


REFUSED = {
    "peft_type": "IA3",
    "use_dora": True,
    "bias": "lora_only",
    "lora_bias": True,
    "modules_to_save": ["lm_head"],
    "alora_invocation_tokens": [1, 2],
    "trainable_token_indices": [0],
    "layer_replication": [[0, 2]],
    "target_parameters": ["mlp.up_proj.weight"],
    "use_qalora": True,
    "use_bdlora": {"nblocks": 2},
    "arrow_config": {"top_k": 1},
    "kasa_config": {},
    "velora_config": {},
    "monteclora_config": {},
}


def test_every_option_of_peft_is_supported_ignored_or_refused():
    known = {*config.AdapterConfig.__struct_fields__, *config._IGNORED, *REFUSED, "init_lora_weights"}
    assert {field.name for field in dataclasses.fields(peft.LoraConfig)} == known


@pytest.mark.parametrize(
    ("option", "value"),
    [
        *REFUSED.items(),
        *(("init_lora_weights", way) for way in ("pissa_niter_4", "olora", "corda", "astra", "loftq", "lora_ga")),
        ("peft_type", None),
        ("use_tomorrows_variant", True),
        ("r", 0),
        ("r", "many"),
        ("lora_alpha", float("nan")),
        ("lora_alpha", 1e300),
        ("rank_pattern", {"q_proj": -1}),
        ("rank_pattern", {"(": 4}),
        ("alpha_pattern", {"[": 4}),
        ("target_modules", "*"),
        ("target_modules", 3),
        ("exclude_modules", "("),
    ],
    ids=str,
)
def test_an_option_is_refused_by_name(tmp_path, base, refusal, option, value):
    assert option in refusal(write_adapter(tmp_path / "a", base, **{option: value})).replace(str(tmp_path), "")


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({LAST: None}, "has no tensor"),
        ({LAST: lambda values: values[1:]}, "has shape"),
        ({LAST: lambda values: values * np.inf}, "not finite"),
        ({LAST: lambda values: values.astype(np.int8)}, "is I8"),
        ({f"{AT}layers.2.mlp.up_proj.lora_A.weight": lambda _: np.ones(1)}, "fits no module"),
        ({f"{AT}layers.0.mlp.up_proj.lora_magnitude_vector": lambda _: np.ones(1)}, "fits no module"),
        ({f"{AT}embed_tokens.lora_embedding_A": lambda _: np.ones(1)}, "embeddings or a head"),
        ({"base_model.model.lm_head.lora_A.weight": lambda _: np.ones(1)}, "embeddings or a head"),
        ({"lm_head.lora_A.weight": lambda _: np.ones(1)}, "embeddings or a head"),
        ({f"{AT}embed_tokens.weight": lambda _: np.ones(1)}, "save_embedding_layers=False"),
        ({LAST.replace("B.", "B.reference."): lambda _: np.ones(1)}, "a folder of its own"),
    ],
)
def test_a_tensor_is_refused_by_name(tmp_path, base, refusal, change, words):
    weights, [(name, edit)] = adapter_weights(base), change.items()
    values = weights.pop(name, None)
    message = refusal(write_adapter(tmp_path / "a", base, weights=weights | ({name: edit(values)} if edit else {})))
    assert name in message
    assert words in message


def test_a_rank_above_the_limit_and_an_adapter_of_nothing(tmp_path, base, refusal):
    assert "rank 9, which is above --max-lora-rank 8" in refusal(write_adapter(tmp_path / "a", base, rank=9))
    assert "selects none" in refusal(write_adapter(tmp_path / "a", base, targets=["c_attn"]))


@pytest.mark.parametrize(
    ("file", "damage", "words"),
    [
        ("adapter_model.safetensors", lambda path: path.write_bytes(path.read_bytes()[:-9]), "truncated or damaged"),
        ("adapter_model.safetensors", lambda path: path.rename(path.with_suffix(".bin")), "safe_serialization=True"),
        ("adapter_config.json", lambda path: path.write_text("{"), "not valid JSON"),
        ("adapter_config.json", Path.unlink, "has no adapter_config.json"),
    ],
)
def test_a_damaged_folder(tmp_path, base, refusal, file, damage, words):
    damage(Path(write_adapter(tmp_path / "a", base)) / file)
    assert words in refusal(tmp_path / "a")


def test_a_path_that_is_no_folder(tmp_path, base, refusal):
    assert "there is no folder" in refusal(tmp_path / "absent")
    assert "give the folder" in refusal(base / "config.json")


def test_a_folder_of_adapters_is_refused_with_their_names(tmp_path, base, refusal):
    for name in "policy", "checkpoint-500":
        write_adapter(tmp_path / "run" / name, base)
    assert "such as checkpoint-500, policy" in refusal(tmp_path / "run")


@pytest.mark.parametrize(
    ("usual", "spelt"),
    [("base_model.model.", ""), (".weight", ".default.weight"), (AT, "_orig_mod.base_model.model._orig_mod.model.")],
)
def test_tensors_that_a_trainer_saved_under_their_own_names(tmp_path, base, model, usual, spelt):
    weights = {name.replace(usual, spelt): values for name, values in adapter_weights(base).items()}
    set_slot(model, 1, write_adapter(tmp_path / "usual", base))
    set_slot(model, 2, write_adapter(tmp_path / "spelt", base, weights=weights))
    assert logprobs(model, 2) == logprobs(model, 1)


def test_too_little_memory(tmp_path, base, model, monkeypatch):
    def full(*_):
        raise MemoryError

    for owner, name, stand_in in (
        (model, "spare_memory", lambda: 1000),
        (model.backend.ops, "prepare_lora_update", full),
    ):
        with monkeypatch.context() as patch, pytest.raises(HeadraceError, match="too little memory"):
            patch.setattr(owner, name, stand_in)
            set_slot(model, 3, write_adapter(tmp_path, base))
    assert logprobs(model, 3) == logprobs(model, 0)


def test_a_config_saved_on_windows_with_options_that_change_nothing(tmp_path, base, model):
    set_slot(model, 1, write_adapter(tmp_path, base))
    expected, path = logprobs(model, 1), tmp_path / "adapter_config.json"
    fields = json.loads(path.read_text()) | {"use_tomorrows_variant": False, "init_lora_weights": "eva"}
    path.write_text(json.dumps(fields | {"modules_to_save": []}, indent=2), encoding="utf-8-sig", newline="\r\n")
    set_slot(model, 2, tmp_path)
    assert logprobs(model, 2) == expected != logprobs(model, 0)
    set_slot(model, 2)
    assert logprobs(model, 2) == logprobs(model, 0)


def test_a_hub_id_is_found_in_the_cache(tmp_path, base, model, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    set_slot(model, 1, write_adapter(tmp_path / "models--org--tuned/snapshots/main", base, seed=5))
    set_slot(model, 2, "org/tuned")
    assert logprobs(model, 2) == logprobs(model, 1)
