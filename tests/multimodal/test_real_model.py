import numpy as np
from PIL import Image, ImageDraw

from headrace import Engine
from tests.support import vision


def test_smolvlm_reads_a_sign_as_it_does_in_transformers(tokenizer):
    folder, one_tile = vision.smolvlm_folder("*.safetensors"), {"size": {"longest_edge": 512}}
    sign = Image.new("RGB", (480, 300), "yellow")
    ImageDraw.Draw(sign).text((240, 150), "MILL LANE", fill="black", font_size=72, anchor="mm")
    text = "<|im_start|>User:<image>What does the sign say?<end_of_utterance>\nAssistant:"
    flags = {"max_total_tokens": 1024, "dtype": "float32"}  # with bfloat16, some CPUs round the activations too
    with Engine(model_path=str(folder), mm_process_config={"image": one_tile}, **flags) as engine:
        reply = engine.generate(text, {"temperature": 0, "max_new_tokens": 16}, image_data=sign, return_logprob=True)
    assert "mill lane" in reply["text"].lower()
    inputs = vision.smol_inputs(tokenizer, text, [sign], one_tile | {"max_image_size": {"longest_edge": 512}}, 64)
    expected = vision.expected_logprobs(vision.load_oracle(folder), inputs, reply["output_ids"])
    logprobs = [logprob for logprob, _, _ in reply["meta_info"]["output_token_logprobs"]]
    assert np.abs(expected[-len(logprobs) :] - logprobs).mean() < 0.01
