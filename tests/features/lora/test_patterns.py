import random
import re

import pytest

from headrace.features.lora.config import AdapterConfig, AdapterError
from headrace.features.lora.patterns import MAX_CHARS, Pattern
from tests.support.adapters import adapter_weights, write_adapter
from tests.support.server import Server

MODULE = "model.layers.10.self_attn.q_proj"


def random_regex(rng, depth):
    if not depth:
        return rng.choice(["a", "b", "A", ".", r"\.", "[^a]", r"\w", "", "^", "$", r"\b", "(?<=a)", r"(?<!b\.)"])
    forms = ["%s%s", "%s%s", "(%s|%s)", "(%s)*%s", "(%s)+?%s", "(%s){2,3}%s", "(%s){7}%s", "(?!%s)%s", "(?=%s)%s"]
    return rng.choice([*forms, "(?i:%s)%s"]) % (random_regex(rng, depth - 1), random_regex(rng, rng.randrange(depth)))


def test_matching_agrees_with_pythons_re():
    rng, matches = random.Random(0), 0
    for _ in range(2000):
        source = random_regex(rng, 3)
        pattern = Pattern(source)
        for name in ("".join(rng.choices("ab.", k=length)) for length in range(6)):
            expected = re.fullmatch(source, name) is not None
            assert (len(name) in pattern.ends(name, [0])) == expected, (source, name)
            matches += expected
    assert matches > 500


@pytest.mark.parametrize("source", ["(.*)*(.*)*x", "(?!(.|.)*x)((.+)+)+y", "((.?){99999}){99999}x", ".*" * 40 + "x"])
def test_every_option_ends_on_a_regex_that_backtracks(source):
    assert not AdapterConfig(target_modules=source).targets(MODULE)
    assert AdapterConfig(exclude_modules=source).targets(MODULE)
    assert not AdapterConfig(layers_to_transform=10, layers_pattern=source).targets(MODULE)
    assert AdapterConfig(rank_pattern={source: 1}, alpha_pattern={source: 2}).scale(MODULE) == 1


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (r"(a)\1", "a backreference"),
        ("a*+", "possessive"),
        ("a" * (MAX_CHARS + 1), "the limit"),
        ("(.*)*" * 999, "steps"),
    ],
)
def test_what_would_take_too_long_is_refused_by_name(source, cause):
    with pytest.raises(AdapterError, match=f"target_modules .*{cause}"):
        AdapterConfig(target_modules=source).targets(MODULE)


def test_a_server_loads_an_adapter_whose_regex_backtracks(tiny_model, tmp_path):
    weights = adapter_weights(tiny_model, ["q_proj"])
    folder = write_adapter(tmp_path, None, "(.*)*(.*)*(?<!k)q_proj", weights=weights)
    with Server(tiny_model, "--threads", 1) as server:
        assert server.post("/load_lora_adapter", {"lora_name": "a", "lora_path": folder}).json()["success"]
        server.assert_healthy()
