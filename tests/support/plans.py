"""Drives a runner with hand-written plans, without a scheduler."""

from headrace.backends.cpu import CpuBackend, instruction_sets
from headrace.backends.reference import ReferenceBackend
from headrace.config.server_args import ServerArgs
from headrace.core.sampling import LogprobOptions, Sampler
from headrace.core.step import PromptScoring, ScheduledRequest, StepPlan, pages_for
from headrace.runner.load import load_model

POOL_TOKENS = 2048
# The best instruction set that keeps activations in float32. Tight tolerances hold only on such a one.
FLOAT32_SET = next(name for name in instruction_sets() if not name.endswith("bf16"))
BEST_SETS = list(dict.fromkeys([FLOAT32_SET, instruction_sets()[0]]))


def load(model, backend="reference", **args):
    """`backend` is "reference", an instruction set, or "cpu" for the one that a server would choose."""
    args = ServerArgs(**{"model_path": str(model), "max_total_tokens": POOL_TOKENS} | args)
    if backend in instruction_sets():
        model = load_model(args, CpuBackend(2, backend))
    else:
        model = load_model(args, ReferenceBackend() if backend == "reference" else None)
    return model, model.info


def run(runner, *scheduled_reqs):
    return runner.launch(StepPlan(list(scheduled_reqs), "default")).result()


def page_tables(limits, tokens, chunk):
    """Window layers go round as few pages as they can, so the pages before a window hold later tokens."""
    scattered = [page * 37 % pages_for(POOL_TOKENS) for page in range(pages_for(tokens))]
    if not limits.window:
        return (scattered,)
    ring = pages_for(limits.window + chunk) + 1
    return scattered, [page % ring for page in range(len(scattered))]


def generate(runner, prompt, new_tokens, chunk=29, allocation=0):
    """The scores of `prompt[1:]` and of a greedy continuation, with the prompt chunked over scattered pages."""
    pages = page_tables(runner.info.limits, len(prompt) + new_tokens, chunk)
    options, scored = LogprobOptions(top=2), []
    for start in range(0, len(prompt), chunk):
        sampler = Sampler() if start + chunk >= len(prompt) else None
        scoring = PromptScoring(0, prompt[start + 1 : start + chunk + 1])
        result = run(
            runner,
            ScheduledRequest(
                0, allocation, start, prompt[start : start + chunk], pages, sampler, options, None, scoring
            ),
        )
        scored += result.prompt_logprobs[0]
    drawn = result.logprobs[0]
    for position in range(len(prompt), len(prompt) + new_tokens - 1):
        drawn += run(
            runner, ScheduledRequest(0, allocation, position, [drawn[-1].token], pages, Sampler(), options)
        ).logprobs[0]
    return scored, drawn
