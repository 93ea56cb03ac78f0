"""The plugin for models whose generated tokens attend to the prompt and an answer window."""

from headrace.core.request import Request
from headrace.core.step import StepPlan
from headrace.scheduler.lists import Lists
from headrace.scheduler.plugin import RequestObserver, StepObserver


class AnswerStarts(RequestObserver, StepObserver):
    """Tells the runner where each prompt ends, and keeps answers out of the prefix cache.

    A generated token attends only to the prompt and to the last few generated tokens, whereas a prompt token attends to
    everything before it. The same tokens therefore have different KV in an answer than in a prompt, and another
    request's prompt must not reuse an answer's KV. The runner needs the prompt's length even during prefill, because a
    retracted request recomputes its answer in prefill chunks.
    """

    def __init__(self, lists: Lists) -> None:
        self._lists = lists

    def on_arrival(self, req: Request) -> None:
        req.max_shared_tokens = req.prompt_length

    def after_plan(self, plan: StepPlan, serials: list[int]) -> None:
        for scheduled_req, serial in zip(plan.scheduled_reqs, serials, strict=True):
            req = self._lists.decoding.get(serial) or self._lists.require(serial)  # The first lookup is the fast one.
            scheduled_req.answer_start = req.prompt_length
