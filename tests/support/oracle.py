"""Compares a runner with transformers in float32. `python -m tests.support.oracle MODEL...` prints a table."""

import sys
from itertools import product

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.plans import BEST_SETS, generate, load

PROMPTS = [
    "A water wheel turns the flow of a river into useful work. The channel that leads water to it is called",
    'def merge(left, right):\n    """Merge two sorted lists into one."""\n',
    "Traduis en anglais : « Le moulin tourne tant que la rivière coule. » 水车 🌊",
    "".join(f"On day {day} the mill ground {day * 37 % 101} sacks of flour.\n" for day in range(1, 81)) + "In total,",
]


def load_oracle(folder):
    oracle, report = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, experts_implementation="eager", output_loading_info=True
    )
    assert not report["missing_keys"]
    return oracle


def compare(oracle, runner, prompt, new_tokens, allocation=0):
    """Returns each token's logprob error, and how far each greedy token's logprob is below the oracle's best."""
    prompt_logprobs, output_logprobs = generate(runner, prompt, new_tokens, allocation=allocation)
    tokens = torch.tensor(prompt + [each.token for each in output_logprobs])
    with torch.no_grad():
        logprobs = oracle(tokens[None, :-1]).logits[0].log_softmax(-1)
    expected = logprobs.gather(1, tokens[1:, None])[:, 0].numpy()
    errors = np.abs(expected - [each.logprob for each in prompt_logprobs + output_logprobs])
    return errors, (logprobs.max(-1).values.numpy() - expected)[-new_tokens:]


def single_token_errors(oracle, runner, tokens):
    """Returns the logprob error of the greedy token after each of `tokens`, taken as a whole prompt."""
    return np.concatenate([compare(oracle, runner, [token], 1, index)[0] for index, token in enumerate(tokens)])


def compare_published(model, prompts, backend):
    """Runs `compare` over several prompts, as user messages if the model has a chat template."""
    runner, info = load(model, backend)
    oracle, tokenizer = load_oracle(info.tokenizer_folder), AutoTokenizer.from_pretrained(info.tokenizer_folder)
    results = []
    for allocation, text in enumerate(prompts):
        if tokenizer.chat_template:
            chat = [{"role": "user", "content": text}]
            text = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
        results.append(compare(oracle, runner, tokenizer.encode(text), 48, allocation))
    return map(np.concatenate, zip(*results, strict=True))


if __name__ == "__main__":
    for model, backend in product(sys.argv[1:], BEST_SETS):
        errors, shortfalls = compare_published(model, PROMPTS, backend)
        same = f"{np.sum(shortfalls == 0)} of {len(shortfalls)}"
        print(f"| {model} | `{backend}` | {len(errors):,} | {errors.mean():.4f} | {errors.max():.4f} | {same} |")
