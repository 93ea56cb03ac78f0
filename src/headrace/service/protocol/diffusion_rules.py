"""Refuses the options that a diffusion model cannot support, because they need left-to-right sampling."""

from headrace.core.constraint import Grammar
from headrace.core.errors import InvalidRequestError
from headrace.core.sampling import LogprobOptions, Sampler


def check_sampler(sampler: Sampler) -> None:
    for field in ("repetition_penalty", "frequency_penalty", "presence_penalty"):
        if getattr(sampler, field) != getattr(Sampler(), field):
            raise refusal(f"`{field}`", field)
    if sampler.ngram_ban:
        raise refusal("`custom_logit_processor`", "custom_logit_processor")


def check_answer(grammar: Grammar | None, logprobs: LogprobOptions | None) -> None:
    if grammar and grammar.kind == "tools":
        causes = "by `tool_choice`, by `parallel_tool_calls: false` or by a strict tool"
        raise refusal(f"Forcing or limiting calls ({causes})", "tool_choice")
    if grammar:
        raise refusal(f"A grammar (`{grammar.kind}`)", grammar.kind)
    if logprobs and logprobs.prompt_start is not None:
        raise refusal("Scoring the prompt (`logprob_start_len`)", "logprob_start_len")


def refusal(what: str, field: str | None = None) -> InvalidRequestError:
    return InvalidRequestError(
        f"{what} is not supported with a diffusion model, which does not generate left to right.", field
    )
