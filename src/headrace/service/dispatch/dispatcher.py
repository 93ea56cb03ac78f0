"""Builds the samples of a tokenized call, and sends them to the engines."""

import itertools
import random
from array import array
from collections import defaultdict, deque
from collections.abc import Iterator
from typing import Final

from msgspec.structs import replace

from headrace.config.model_args import ModelArgs
from headrace.core.messages import AbortReq, FinishInfo, GenerateReq, RequestOutput, SubmitReq, Timings, WeightSpan
from headrace.service.dispatch.output_router import OutputRouter
from headrace.service.dispatch.pacing import SlicePacer
from headrace.service.dispatch.pending import AbortRecord, PendingCall
from headrace.service.dispatch.placement import PlacementManager
from headrace.service.dispatch.registry import REQUESTS_PER_MESSAGE, CallRegistry, SentSample
from headrace.service.dispatch.replicas import Replica, Replicas
from headrace.service.inputs.input_processor import ProcessedPrompt
from headrace.service.outputs.generation import Generation
from headrace.service.outputs.sample import Sample
from headrace.service.protocol.priorities import Priorities
from headrace.service.protocol.sampling import Sampling
from headrace.service.telemetry.recorder import RequestRecorder

_TOKENS_PER_MESSAGE: Final = 1 << 18
_PIXEL_BYTES_PER_MESSAGE: Final = 32 << 20
_LOGPROB_REPORT_INTERVAL: Final = 64


class Dispatcher:
    """Turns a tokenized call into engine requests.

    For each sample it builds a `GenerateReq` and a `Sample`, and chooses a replica. It registers the sample under the
    request's serial number, by which the `OutputRouter` later finds it. The requests go out in `SubmitReq` messages of
    bounded size, with a pause between them.
    """

    def __init__(
        self,
        args: ModelArgs,
        calls: CallRegistry,
        replicas: Replicas,
        placement: PlacementManager,
        priorities: Priorities,
        router: OutputRouter,
        recorder: RequestRecorder,
        pacer: SlicePacer,
    ) -> None:
        self._calls = calls
        self._replicas = replicas
        self._placement = placement
        self._priorities = priorities
        self._router = router
        self._recorder = recorder
        self._pacer = pacer
        self._serials = itertools.count()
        self._seeds = random.Random(args.random_seed)
        self._is_decode_worker = args.disaggregation_mode == "decode"

    def send(
        self, pending: PendingCall, generation: Generation, prompts: list[ProcessedPrompt], priority: int | None
    ) -> None:
        """Builds the samples of `pending`, appends them to `generation`, and sends their requests to the engines.

        The first message is sent before this returns, and the rest of a large call is sent in the background. A sample
        that has been aborted is finished here instead of being sent. If the whole call is aborted, `prompts` may be
        empty.
        """
        self._calls.begin_sending(pending, generation)
        # Resolving a new priority value uses up one of a limited number of metric labels. It is done only now, and only
        # for a call that has prompts, so that an invalid call or one that was aborted early uses up no label.
        generation.priority = self._priorities.resolve(priority if prompts else None)
        for rid in self._calls.ids.take_early_aborts(generation.all_ids):
            pending.abort(AbortReq(rid), self._replicas.weight_version)
        self._pacer.run(self._send_slices(pending, generation, deque(prompts)))

    def _send_slices(
        self, pending: PendingCall, generation: Generation, prompts: deque[ProcessedPrompt]
    ) -> Iterator[bool]:
        """Builds and sends one message's worth of samples at a time, and yields True between two such slices.

        Each prompt is dropped after its last sample, so that a large call never holds all its prompts and samples.
        """
        n, num_samples = pending.ids.n, pending.ids.num_samples
        seeds = array("q", (self._seeds.getrandbits(63) for _ in prompts))
        slice_size = _requests_per_message(prompts, n)
        for start in range(0, num_samples, slice_size):
            if start:
                yield True
            pending.num_built = min(start + slice_size, num_samples)
            requests: defaultdict[Replica, list[GenerateReq]] = defaultdict(list)
            aborted: list[tuple[Sample, AbortRecord]] = []
            for index in range(start, pending.num_built):
                if abort := pending.abort_of(index):
                    sample = self._aborted_sample(pending, index, abort)
                    aborted.append((sample, abort))
                else:
                    request = self._make_request(pending, generation, index, prompts[0], seeds[index // n])
                    sample = self._sent_sample(pending, generation, index, prompts[0], request)
                    requests[self._replicas[sample.dp_rank or 0]].append(request)
                generation.samples.append(sample)
                if prompts and index % n == n - 1:
                    prompts.popleft()
            for replica, batch in requests.items():
                replica.engine.send(SubmitReq(batch))
            if pending.num_built == num_samples:
                self._calls.end_pending(pending)
            # Finish the aborted samples only after the others have been sent. Finishing a sample can set off another
            # abort, which would miss any sample that had been built but had not yet reached the engine.
            for sample, abort in aborted:
                self._router.add(generation, sample, _aborted_output(abort), abort.aborted_at)

    def _make_request(
        self, pending: PendingCall, generation: Generation, index: int, prompt: ProcessedPrompt, default_seed: int
    ) -> GenerateReq:
        prompt_index, sample_index = divmod(index, pending.ids.n)
        sampling, adapter = pending.samplings[prompt_index], pending.adapters[prompt_index]
        seed = default_seed if sampling.seed is None else sampling.seed
        (_, bootstrap), logprobs = pending.assignments[index], prompt.logprobs
        # Under prefill/decode disaggregation, the gateway takes the prompt's logprobs from the prefill worker's reply,
        # so the decode worker need not report them.
        if bootstrap and logprobs and self._is_decode_worker:
            logprobs = replace(logprobs, prompt_start=None)
        return GenerateReq(
            serial=next(self._serials),
            rid=pending.ids.rid(index),
            parents=pending.ids.parents(index),
            prompt=prompt.ids,
            sampler=replace(sampling.sampler, seed=seed, sample_index=sample_index),
            stop=prompt.stop,
            logprobs=logprobs,
            stream_interval=_report_interval(generation, sampling, prompt),
            cache_namespace=adapter.namespace(prompt.cache_namespace) if adapter else prompt.cache_namespace,
            grammar=prompt.answer.grammar,
            priority=generation.priority.rank,
            priority_label=generation.priority.label,
            pin=generation.pin,
            withhold=generation.defer is not None,
            token_types=prompt.token_types,
            adapter=adapter.slot if adapter else 0,
            bootstrap=bootstrap,
            mm_items=prompt.mm_items,
            link=pending.link,
        )

    def _sent_sample(
        self, pending: PendingCall, generation: Generation, index: int, prompt: ProcessedPrompt, request: GenerateReq
    ) -> Sample:
        """Builds and registers the sample that `request` runs."""
        prompt_index, sample_index = divmod(index, pending.ids.n)
        rank, _ = pending.assignments[index]
        # All samples of a prompt go to the replica of its first sample, so that they share the prompt's KV cache.
        if rank is None and sample_index:
            rank = generation.samples[index - sample_index].dp_rank
        sample = Sample(
            index,
            request.rid,
            request.parents,
            pending.samplings[prompt_index],
            self._replicas.weight_version,
            dp_rank=self._placement.choose_rank(rank),
            request=request,
            plan=prompt.answer,
            adapter=pending.adapters[prompt_index],
            has_siblings=len(pending.assignments) > 1,
        )
        self._replicas[sample.dp_rank or 0].num_unfinished += 1
        self._calls.sent[request.serial] = SentSample(generation, sample)
        self._recorder.received(generation, sample)
        return sample

    def _aborted_sample(self, pending: PendingCall, index: int, abort: AbortRecord) -> Sample:
        """Builds a sample that will never be sent. Under disaggregation, also aborts its peer on the other worker."""
        ids, (rank, bootstrap) = pending.ids, pending.assignments[index]
        self._placement.abort_peer(rank, bootstrap, abort.reason)
        sampling = pending.samplings[index // ids.n]
        return Sample(index, ids.rid(index), ids.parents(index), sampling, abort.weight_version, dp_rank=rank)


def _aborted_output(abort: AbortRecord) -> RequestOutput:
    version = abort.weight_version
    finish_info = FinishInfo(abort.reason, [WeightSpan(version, 0, 0)], Timings(0.0, 0.0, 0.0))
    return RequestOutput(
        serial=-1, tokens=[], weight_version=version, cached_tokens=0, num_retractions=0, finish_info=finish_info
    )


def _requests_per_message(prompts: deque[ProcessedPrompt], n: int) -> int:
    """Returns how many requests fit in one `SubmitReq`, given its limits on requests, tokens and pixel bytes."""
    longest = max((len(prompt.ids) for prompt in prompts), default=1)
    with_images = (prompt.mm_items for prompt in prompts if prompt.mm_items)
    max_pixel_bytes = max((sum(len(each.pixels) for each in mm_items) for mm_items in with_images), default=0)
    max_prompts = max(1, min(_TOKENS_PER_MESSAGE // longest, _PIXEL_BYTES_PER_MESSAGE // (max_pixel_bytes or 1)))
    return min(REQUESTS_PER_MESSAGE, max_prompts * n)  # A prompt's samples share its tokens and its pixels.


def _report_interval(generation: Generation, sampling: Sampling, prompt: ProcessedPrompt) -> int | None:
    """Returns how many tokens the engine collects for each output, or None to report only the first token and the end.

    A request with logprobs reports periodically even if it is not streamed, so that the service can abort it once it
    exceeds `MAX_CALL_LOGPROBS`.
    """
    if generation.stream:
        return sampling.stream_interval
    return _LOGPROB_REPORT_INTERVAL if prompt.logprobs else None
