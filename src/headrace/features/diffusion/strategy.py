"""The decode strategy for diffusion language models (dLLMs).

A diffusion block is a fixed number of consecutive positions that the model generates together, over several denoising
steps. It is unrelated to a KV page.
"""

from collections.abc import Callable
from typing import Final

from headrace.core.list_kind import ListKind
from headrace.core.messages import Aborted, FinishReason
from headrace.core.request import Request
from headrace.core.step import LaunchedStep, StepPlan, StepResult, StepRunner
from headrace.features.diffusion.algorithms import Algorithm
from headrace.features.diffusion.block_state import BlockState
from headrace.features.diffusion.denoising import schedule_denoising
from headrace.kv_cache.diffusion_blocks import DiffusionBlocks
from headrace.scheduler.output_tokens import append_output
from headrace.scheduler.plugin import ChunkLimit, DecodeStrategy, Lifecycle, RequestObserver
from headrace.scheduler.request_list import move
from headrace.scheduler.scheduler import Scheduler


class _SerialRunner:
    # A denoising step reads the tokens that the previous one kept, so steps cannot overlap.
    max_in_flight: Final = 1

    def __init__(self, runner: StepRunner) -> None:
        self._runner = runner

    def launch(self, plan: StepPlan) -> LaunchedStep:
        return self._runner.launch(plan)


class Diffusion(DecodeStrategy, ChunkLimit, RequestObserver, Lifecycle):
    """Generates each request's output block by block, with one denoising step in every engine step.

    The prompt is prefilled up to its last whole block, and the request then moves to the `DLLM` list. The block that is
    being denoised lives in a `BlockState`. The request's tokens grow only by finished blocks, and `computed` covers
    only their final KV, so the prefix cache and other readers never see an unfinished block.
    """

    def __init__(self, scheduler: Scheduler, algorithm: Algorithm, mask: int) -> None:
        self._scheduler = scheduler
        self._kv_cache = scheduler.kv_cache
        self._blocks = DiffusionBlocks(scheduler.config.limits)
        self._denoising = scheduler.lists[ListKind.DLLM]
        self._algorithm = algorithm
        self._mask = mask
        self._block_states: dict[int, BlockState] = {}  # each request's current block, by serial

    def start(self, runner: StepRunner, wake: Callable[[], None]) -> StepRunner:
        return _SerialRunner(runner)

    def allocate(self) -> None:
        """Allocates the KV pages for each request's diffusion block, and retracts requests until the pages fit."""
        scheduler = self._scheduler
        while not (
            scheduler.halted or scheduler.steps_blocked or self._kv_cache.allocate_for_decode(list(self._denoising))
        ):
            scheduler.admission.retract(scheduler.admission.retraction_victim())

    def limit_chunk(self, req: Request, max_tokens: int, plan: StepPlan) -> int:
        """Ends a prefill chunk at the start of the first block to be denoised."""
        return min(max_tokens, self._blocks.next_block(req).start - req.scheduled)

    def take_request(self, req: Request) -> bool:
        """Moves the request to the `DLLM` list and returns True, once all of its whole blocks are scheduled."""
        is_ready = req.scheduled == self._blocks.next_block(req).start
        if is_ready:
            move([req], self._scheduler.lists.chunked, self._denoising)
        return is_ready

    def extend_plan(self, plan: StepPlan, serials: list[int]) -> None:
        """Adds each request's denoising step to the plan.

        The plan may already hold the request's last prefill chunk. The denoising step computes those tokens too, so it
        replaces the chunk at the same index in the plan. Keeping the index matters, because later prompts in the plan
        may read the KV pages that the chunk writes.
        """
        index_by_serial = {serial: index for index, serial in enumerate(serials)}
        for req in self._denoising:
            block = self._blocks.next_block(req)
            if req.serial not in self._block_states:
                self._block_states[req.serial] = BlockState(
                    self._algorithm, self._mask, req.tokens[block.start :], len(block)
                )
            block_state = self._block_states[req.serial]
            scheduled_req = schedule_denoising(
                req, block_state, block.start, self._mask, self._algorithm.repeat_penalty
            )
            if req.serial in index_by_serial:
                plan.scheduled_reqs[index_by_serial[req.serial]] = scheduled_req
            else:
                plan.scheduled_reqs.append(scheduled_req)
                serials.append(req.serial)

    def commit(self, plan: StepPlan, serials: list[int], result: StepResult) -> None:
        for index, serial in enumerate(serials):
            if not (req := self._denoising.get(serial)):
                continue
            req.computed = req.scheduled = self._blocks.next_block(req).start
            if index in result.errors:
                self._denoising.abort_one(req, Aborted(result.errors[index], 500))
                continue
            block_state = self._block_states[serial]
            block_state.apply_step(result.logprobs.get(index, ()), plan.weight_version)
            if block_state.is_finished:
                self._emit(req, self._block_states.pop(serial))

    def on_retract(self, req: Request) -> None:
        self._block_states.pop(req.serial, None)

    def on_finish(self, req: Request, reason: FinishReason) -> None:
        self._block_states.pop(req.serial, None)

    def _emit(self, req: Request, block_state: BlockState) -> None:
        """Appends a finished block's tokens to the request's output, up to the first stop condition."""
        scheduler, length_before = self._scheduler, len(req.tokens)
        if req.first_token_at is None:
            req.first_token_at = scheduler.clock()
        # Appending nothing finishes a request that asked for no tokens.
        reason = append_output(req, [], "")
        for sample, version in block_state.generated_tokens():
            reason = append_output(req, [sample.token], version)
            if req.params.logprobs is not None:
                req.logprobs.append(sample)
            if reason is not None:
                break
        scheduler.stats.generated(len(req.tokens) - length_before)
        # If the last denoising step changed no token, the KV that it wrote is final, and counts as computed. Rounding
        # down excludes a block that a stop condition cut short, because its KV depends on the dropped tokens.
        if not block_state.has_changed:
            req.computed = req.scheduled = self._blocks.round_down(len(req.tokens))
        if reason is not None:
            scheduler.finish(req, reason)
        elif len(req.tokens) >= req.next_report:
            scheduler.outbox.report(req)
