"""Teach a model to use words that begin with "s", by REINFORCE. Headrace samples, and torch learns.

pip install torch transformers
python examples/rl_alliteration.py HuggingFaceTB/SmolLM2-135M-Instruct
"""

import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import headrace

PROMPT = "My favourite things are"
ROLLOUTS, TOKENS = 32, 6
TRAINED_LAYERS = 4  # only the last few learn, which spares a CPU most of the backward pass
LEARNING_RATE = 5e-4


def reward(text: str) -> float:
    """Repeating a word earns nothing."""
    return len({word for word in text.lower().split() if word.startswith("s")}) / TOKENS


def logprobs(policy: torch.nn.Module, prompt: list[int], answers: torch.Tensor) -> torch.Tensor:
    tokens = torch.cat([torch.tensor(prompt).expand(len(answers), -1), answers[:, :-1]], dim=1)
    logits = policy(tokens, logits_to_keep=TOKENS, use_cache=False).logits
    return logits.log_softmax(-1).gather(-1, answers[..., None])[..., 0]


def main(model: str, steps: str = "20") -> None:
    prompt = AutoTokenizer.from_pretrained(model).encode(PROMPT)
    policy = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).requires_grad_(False)
    policy.model.layers[-TRAINED_LAYERS:].requires_grad_(True)
    trained = {name: weight for name, weight in policy.named_parameters() if weight.requires_grad}
    optimizer = torch.optim.Adam(trained.values(), LEARNING_RATE)

    with headrace.Engine(model_path=model, dtype="float16", weight_version="0") as engine:
        for step in range(int(steps)):
            sampling = {"n": ROLLOUTS, "max_new_tokens": TOKENS, "ignore_eos": True, "sampling_seed": step}
            rollouts = engine.generate(input_ids=prompt, sampling_params=sampling, return_logprob=True)
            meta_infos = [rollout["meta_info"] for rollout in rollouts]
            assert all(
                each["weight_versions"] == [{"version": str(step), "start": 0, "end": TOKENS}] for each in meta_infos
            )

            rewards = torch.tensor([reward(rollout["text"]) for rollout in rollouts])
            ours = logprobs(policy, prompt, torch.tensor([rollout["output_ids"] for rollout in rollouts]))
            served = torch.tensor([[entry[0] for entry in each["output_token_logprobs"]] for each in meta_infos])
            gap, sample = (ours - served).abs().mean(), rollouts[0]["text"]
            print(f"step {step:2}  reward {rewards.mean():.2f}  logprob gap {gap:.4f}  {sample!r}", flush=True)

            advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-6)
            optimizer.zero_grad()
            (-advantages * ours.sum(dim=1)).mean().backward()
            optimizer.step()

            success, message = engine.update_weights_from_tensor(trained, weight_version=str(step + 1))
            assert success, message


if __name__ == "__main__":
    main(*sys.argv[1:])
