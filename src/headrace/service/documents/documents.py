"""Validates a call that has a `document`, and builds the prompt of each page group.

A page group is a run of consecutive document pages that go into one engine request. The API calls it a window.
"""

from functools import partial

from headrace.config.model_args import ModelArgs
from headrace.core.errors import Field, InvalidRequestError, MessageParts
from headrace.service.dispatch.aborter import Aborter
from headrace.service.dispatch.dispatcher import Dispatcher
from headrace.service.dispatch.ids import name_samples
from headrace.service.dispatch.pending import PendingCall
from headrace.service.dispatch.placement import PlacementManager
from headrace.service.dispatch.registry import CallRegistry
from headrace.service.dispatch.replicas import Replicas
from headrace.service.documents.chain import DocumentChain, PageGroupSource
from headrace.service.documents.pages import PageReader, Pages
from headrace.service.documents.prompt import for_page_group, with_pages_apart
from headrace.service.inputs.history import NO_HISTORY
from headrace.service.inputs.image_inputs import ImageInputs
from headrace.service.inputs.image_memory import ImageReservation
from headrace.service.inputs.input_processor import InputProcessor, ProcessedPrompt
from headrace.service.inputs.multimodal_inputs import MultiModalInputs
from headrace.service.protocol.call import Call, Conversation, DocumentOptions, Prompt
from headrace.service.protocol.sampling import Sampling
from headrace.service.resources.workers import HUGE, LARGE, WorkerThreads
from headrace.text.served import require_tokenizer


class DocumentProcessor:
    """Creates the two objects that run a document call.

    `chain` validates the call and returns its `DocumentChain`. `page_groups` returns the source from which that chain
    gets each page group's prompt.
    """

    def __init__(
        self,
        args: ModelArgs,
        images: ImageInputs,
        input_processor: InputProcessor,
        workers: WorkerThreads,
        replicas: Replicas,
        placement: PlacementManager,
        calls: CallRegistry,
        dispatcher: Dispatcher,
        aborter: Aborter,
    ) -> None:
        self.pages = PageReader(args, images, workers)
        self.workers = workers
        self.images = images
        self.input_processor = input_processor
        self.marker = input_processor.tokenizer.token_text(images.marker)
        self._is_disaggregated = args.disaggregation_mode != "null"
        self._replicas = replicas
        self._placement = placement
        self._calls = calls
        self._dispatcher = dispatcher
        self._aborter = aborter
        self._tokenizer = input_processor.tokenizer

    def chain(self, call: Call, sampling: Sampling, is_deferred: bool) -> DocumentChain:
        options = call.document
        assert options is not None
        require_tokenizer(self._tokenizer, "document")
        self._refuse_conflicts(call, sampling, is_deferred)
        ids = name_samples(call, 1)
        ((rank, _),) = self._placement.assign(call, [sampling], is_deferred)
        return DocumentChain(
            call,
            options,
            sampling,
            ids,
            rank,
            replicas=self._replicas,
            calls=self._calls,
            dispatcher=self._dispatcher,
            aborter=self._aborter,
            tokenizer=self._tokenizer,
            workers=self.workers,
        )

    def page_groups(self, call: Call) -> PageGroupSource:
        assert call.document is not None
        return _PageGroups(self, call.prompts[0], call.document)

    def _refuse_conflicts(self, call: Call, sampling: Sampling, is_deferred: bool) -> None:
        prompt = call.prompts[0]
        chat = prompt.source if isinstance(prompt.source, Conversation) else None
        conflicts: dict[MessageParts, object] = {
            ("a batch of prompts",): call.batch,
            (Field("n"), " above 1"): sampling.n > 1,
            (Field("session_params"),): call.session,
            (Field("logprob_start_len"),): prompt.logprobs.enabled and prompt.logprobs.start >= 0,
            (Field("tools"),): chat and chat.tools,
            (Field("input_ids"),): chat.ids is not None if chat else isinstance(prompt.source, list),
            ("--disaggregation-mode",): self._is_disaggregated,
            ("an engine that defers its replies",): is_deferred,
        }
        if conflict := next((parts for parts, applies in conflicts.items() if applies), None):
            raise InvalidRequestError((Field("document"), " does not work with ", *conflict, "."))


class _PageGroups:
    """The `PageGroupSource` of one document. A page group's images are loaded only just before the chain sends it."""

    _pages: Pages

    def __init__(self, documents: DocumentProcessor, prompt: Prompt, options: DocumentOptions) -> None:
        self._documents = documents
        self._prompt = prompt
        self._options = options
        self._file_reservation = ImageReservation(documents.images.memory)

    async def open(self) -> list[range]:
        documents = self._documents
        self._prompt = await documents.workers.run(lambda: with_pages_apart(self._prompt), LARGE)
        self._pages = await documents.pages.open(self._prompt, self._options, self._file_reservation)
        return self._pages.groups

    async def prepare(self, pending: PendingCall, pages: range) -> ProcessedPrompt:
        documents, workers, (sampling,) = self._documents, self._documents.workers, pending.samplings
        pending.images = ImageReservation(documents.images.memory)

        async def tokenize(prompts: list[Prompt], mm_inputs: MultiModalInputs | None) -> list[ProcessedPrompt]:
            work = partial(documents.input_processor.prepare, [(prompts[0], sampling)], NO_HISTORY, mm_inputs)
            return await workers.run(work, HUGE)

        async with self._pages.images(pages) as images:
            prompt = await workers.run(
                lambda: for_page_group(self._prompt, images, pages.start, documents.marker), LARGE
            )
            return (await documents.images.prepare([prompt], tokenize, pending.images))[0]

    def close(self) -> None:
        self._file_reservation.release()
