"""Refuses the options that a diffusion model cannot support, because they need left-to-right sampling."""

from headrace.core.constraint import Grammar
from headrace.core.errors import Field, InvalidRequestError
from headrace.core.sampling import LogprobOptions, Sampler


def check_sampler(sampler: Sampler) -> None:
    for field in ("repetition_penalty", "frequency_penalty", "presence_penalty"):
        if getattr(sampler, field) != getattr(Sampler(), field):
            raise refusal(Field(field))
    if sampler.ngram_ban:
        raise refusal(Field("custom_logit_processor"))


def check_answer(grammar: Grammar | None, logprobs: LogprobOptions | None) -> None:
    if grammar and grammar.kind == "tools":
        causes = "by `tool_choice`, by `parallel_tool_calls: false` or by a strict tool"
        raise refusal(f"Forcing or limiting calls ({causes})", field="tool_choice")
    if grammar:
        raise refusal("A grammar (", Field(grammar.kind), ")")
    if logprobs and logprobs.prompt_start is not None:
        raise refusal("Scoring the prompt (", Field("logprob_start_len"), ")")


def refusal(*what: str | Field, field: str | None = None) -> InvalidRequestError:
    return InvalidRequestError(
        (*what, " is not supported with a diffusion model, which does not generate left to right."), field
    )
