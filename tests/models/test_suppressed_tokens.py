import json
import shutil

from headrace import Engine


def test_the_tokens_that_a_checkpoint_suppresses_are_never_sampled(tmp_path, tiny_model):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps({"suppress_tokens": [7, 8, 10**9]}))
    params = {"max_new_tokens": 4, "temperature": 0, "logit_bias": {"7": 1e9, "8": 1e9, "9": 100}}
    with Engine(model_path=str(folder)) as engine:
        assert engine.generate(input_ids=[7, 8], sampling_params=params)["output_ids"] == [9] * 4
