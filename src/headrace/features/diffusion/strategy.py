"""Takes each request once its prompt's whole blocks are planned, and gives it one pass in every step."""

from collections.abc import Callable
from typing import Final

from headrace.core.list_kind import ListKind
from headrace.core.messages import Aborted, FinishReason
from headrace.core.request import Request
from headrace.core.step import LaunchedStep, StepPlan, StepResult, StepRunner
from headrace.features.diffusion.algorithms import Algorithm
from headrace.features.diffusion.block_state import BlockState
from headrace.features.diffusion.denoising import pass_segment
from headrace.features.diffusion.memory import DiffusionCacheManager
from headrace.scheduler.output_tokens import extend
from headrace.scheduler.plugin import Plugin
from headrace.scheduler.request_list import RequestList, move
from headrace.scheduler.scheduler import Scheduler


class _OneAtATime:
    max_in_flight: Final = 1  # a pass reads what the one before it kept

    def __init__(self, runner: StepRunner) -> None:
        self._runner = runner

    def launch(self, plan: StepPlan) -> LaunchedStep:
        return self._runner.launch(plan)


class Diffusion(Plugin):
    """A request's tokens grow only by finished blocks, and `computed` covers only their final KV.

    So all that reads a request, and the prefix cache, never meet the block that is being filled.
    """

    def __init__(self, scheduler: Scheduler, algorithm: Algorithm, mask: int) -> None:
        assert isinstance(scheduler.memory, DiffusionCacheManager)
        self._scheduler = scheduler
        self._memory = scheduler.memory
        self._filling = scheduler.lists[ListKind.DLLM]
        self._algorithm = algorithm
        self._mask = mask
        self._canvases: dict[int, BlockState] = {}  # by serial

    def start(self, runner: StepRunner, wake: Callable[[], None]) -> StepRunner:
        return _OneAtATime(runner)

    def planning(self) -> None:
        scheduler = self._scheduler
        while not (scheduler.halted or scheduler.held or self._memory.grow(list(self._filling))):
            scheduler.admission.retract(scheduler.admission.retraction_victim())

    def chunk_size(self, req: Request, most: int, plan: StepPlan) -> int:
        return min(most, self._memory.block(req).start - req.scheduled)

    def takes_admitted(self, req: Request) -> bool:
        return self.takes_planned(req)

    def takes_planned(self, req: Request) -> bool:
        is_ready = req.scheduled == self._memory.block(req).start
        if is_ready:
            move([req], self._scheduler.lists.chunked, self._filling)
        return is_ready

    def planned(self, plan: StepPlan, serials: list[int]) -> None:
        """A first pass takes the place of the chunk that it includes: later prompts may read that one's pages."""
        chunks = {serial: index for index, serial in enumerate(serials)}
        for req in self._filling:
            block = self._memory.block(req)
            if req.serial not in self._canvases:
                self._canvases[req.serial] = BlockState(
                    self._algorithm, self._mask, req.tokens[block.start :], len(block)
                )
            canvas = self._canvases[req.serial]
            scheduled_req = pass_segment(req, canvas, block.start, self._mask, self._algorithm.repeat_penalty)
            if req.serial in chunks:
                plan.scheduled_reqs[chunks[req.serial]] = scheduled_req
            else:
                plan.scheduled_reqs.append(scheduled_req)
                serials.append(req.serial)

    def committing(self, plan: StepPlan, serials: list[int], result: StepResult) -> None:
        for index, serial in enumerate(serials):
            if not (req := self._filling.get(serial)):
                continue
            req.computed = req.scheduled = self._memory.block(req).start
            if index in result.errors:
                self._filling.abort_one(req, Aborted(result.errors[index], 500))
                continue
            canvas = self._canvases[serial]
            canvas.paint(result.logprobs.get(index, ()), plan.weight_version)
            if canvas.is_finished:
                self._emit(req, self._canvases.pop(serial))

    def retracting(self, req: Request, queue: RequestList) -> RequestList:
        self._canvases.pop(req.serial, None)
        return queue

    def ended(self, req: Request, reason: FinishReason) -> None:
        self._canvases.pop(req.serial, None)

    def _emit(self, req: Request, canvas: BlockState) -> None:
        scheduler, known = self._scheduler, len(req.tokens)
        if req.first_token_at is None:
            req.first_token_at = scheduler.clock()
        reason = extend(req, [], "")  # it may have asked for no token
        for draw, version in canvas.strokes():
            reason = extend(req, [draw.token], version)
            if req.spec.logprobs is not None:
                req.logprobs.append(draw)
            if reason is not None:
                break
        scheduler.meter.generated(len(req.tokens) - known)
        if not canvas.has_changed:  # the KV of a block that was cut short is of tokens that are gone
            req.computed = req.scheduled = self._memory.whole(len(req.tokens))
        if reason is not None:
            scheduler.finish(req, reason)
        elif len(req.tokens) >= req.next_report:
            scheduler.outbox.report(req)
