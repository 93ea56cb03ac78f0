"""Speculative decoding statistics, under SGLang's names."""

from headrace.core.messages import DraftCounts
from headrace.core.snapshot import Totals
from headrace.service.protocol.generate_response import MetaInfo


def add_spec_stats(meta: MetaInfo, drafts: DraftCounts | None, completion_tokens: int) -> None:
    """Adds a speculated request's fields to `meta`. As in SGLang, the accept length includes the first token."""
    if drafts is None or not drafts.steps:
        return
    meta["spec_accept_length"] = completion_tokens / drafts.steps
    meta["spec_accept_rate"] = drafts.accepted / max(drafts.proposed, 1)
    meta["spec_verify_ct"] = drafts.steps
    meta["spec_num_correct_drafts"] = drafts.accepted
    meta["spec_num_proposed_drafts"] = drafts.proposed


def accept_length(totals: Totals) -> float:
    """Returns the mean number of tokens that a request gets from a verify step, since launch."""
    return (totals.verify_steps + totals.accepted_drafts) / max(totals.verify_steps, 1)


def accept_rate(totals: Totals) -> float:
    return totals.accepted_drafts / max(totals.proposed_drafts, 1)
