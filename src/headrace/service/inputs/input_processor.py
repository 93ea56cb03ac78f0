"""Renders, tokenizes and validates prompts, and fits them to the context length. Safe on any thread."""

import logging
from collections.abc import Iterable, Sequence
from functools import partial
from typing import TYPE_CHECKING

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from headrace.config.model_args import ModelArgs
from headrace.core.errors import Field, InvalidRequestError
from headrace.core.info import EngineInfo
from headrace.core.multimodal import MultiModalItem
from headrace.core.sampling import LogprobOptions, StopRule
from headrace.service.chat.answer_plan import AnswerPlan
from headrace.service.chat.chat_model import ChatModel
from headrace.service.inputs.embedding_inputs import EmbeddingInputs
from headrace.service.inputs.history import SessionHistory
from headrace.service.inputs.long_text import encode_enough
from headrace.service.inputs.rerank_inputs import detect_reranker
from headrace.service.protocol import diffusion_rules, limits
from headrace.service.protocol.call import Conversation, LogprobRequest, Prompt, PromptSource
from headrace.service.protocol.limits import check_limit
from headrace.service.protocol.parsing import check_token_ids
from headrace.service.protocol.sampling import Sampling
from headrace.service.resources.workers import LARGE, InputSize
from headrace.text.chat.image_parts import find_images, has_images
from headrace.text.served import choose_tokenizer, collect_eos_token_ids, require_tokenizer
from headrace.text.stops import check_stop_regexes
from headrace.text.tokenizer import Tokenizer
from headrace.utils.cancellation import check_cancelled

if TYPE_CHECKING:
    from headrace.service.inputs.multimodal_inputs import MultiModalInputs

log = logging.getLogger(__name__)


class ProcessedPrompt(Struct, frozen=True, gc=False):
    """What the samples of one prompt have in common."""

    ids: list[int]
    stop: StopRule
    logprobs: LogprobOptions | None
    cache_namespace: tuple[str, ...]
    answer: AnswerPlan
    token_types: tuple[int, ...] = ()
    mm_items: tuple[MultiModalItem, ...] = ()


def text_length(source: str | Conversation) -> int:
    """Returns the characters in a text. A conversation, which is not yet rendered, is measured as JSON."""
    return len(source if isinstance(source, str) else msgspec.json.encode(source))


def tokenize_size(prompts: list[Prompt], samplings: list[Sampling], history: SessionHistory) -> InputSize:
    """Returns the size of the input to `InputProcessor.prepare`, for prompts without images."""
    if (size := InputSize(items=len(prompts))).is_large:  # measuring each prompt would itself be slow
        return size
    if any(sampling.stop.regexes for sampling in samplings):
        return LARGE
    chars, ids = 0, history.length * len(prompts)
    for prompt in prompts:
        chars += len(prompt.query) + len(prompt.instruct)
        if isinstance(prompt.source, list):
            ids += len(prompt.source)
        else:
            chars += text_length(prompt.source)
    return InputSize(items=len(prompts), costly_values=chars, cheap_values=ids)


def _images_advice(args: ModelArgs, info: EngineInfo) -> str:
    """Says what keeps the server from taking images, if that may be the launch and not the model."""
    if args.language_model_only:
        return " The server was started with --language-model-only."
    if info.model.load_format == "gguf":
        return " For images, a GGUF model needs its mmproj file: put it beside the model, or name it with --mmproj."
    return ""


class InputProcessor:
    """Turns each `Prompt` into a `ProcessedPrompt`, which is ready for the engine.

    It renders a conversation, tokenizes the text, expands the image placeholders and prepends any session history. It
    then fits the prompt and `max_new_tokens` to the context length, and plans how the answer is parsed.
    """

    def __init__(self, args: ModelArgs, info: EngineInfo) -> None:
        self.tokenizer = choose_tokenizer(args, info)
        self.chat = ChatModel(args, info.tokenizer_folder, self.tokenizer, info.model.images)
        if self.chat.template_source and info.model.embedding is None:
            log.info("Chat format: %s", self.chat.format_summary)
        self._vocab_size = info.model.vocab_size
        self._limits = info.limits
        self._max_tokens = info.limits.max_request_tokens
        self._is_diffusion = info.model.diffusion is not None
        self._truncate = args.allow_auto_truncate
        self._images_advice = _images_advice(args, info)
        embedding = info.model.embedding
        self._embedding_inputs = embedding and EmbeddingInputs(
            self.tokenizer, embedding, self._max_tokens, self._truncate
        )
        may_rerank = len(embedding.labels) == 1 if embedding else not self._is_diffusion
        # Without a classifier's head, a reranking prompt leaves room for the one token whose logprobs are its score.
        rerank_tokens = self._max_tokens if embedding else self._max_tokens - 1
        self.rerank_inputs = (
            detect_reranker(self.chat, self.tokenizer, rerank_tokens, self._truncate) if may_rerank else None
        )
        self._bos = _added_bos(self.tokenizer)
        self.eos_token_ids = collect_eos_token_ids(info.model, self.tokenizer)

    def prepare(
        self,
        prompts: Iterable[tuple[Prompt, Sampling]],
        history: SessionHistory,
        mm_inputs: "MultiModalInputs | None" = None,
    ) -> list[ProcessedPrompt]:
        """Returns the processed prompts. Each one continues from the session's `history`."""
        ready: list[ProcessedPrompt] = []
        tokens = num_logprobs = 0
        history_ids, history_items = history.tokens(), history.mm_items()
        if history_items and history_items[-1].end > len(history_ids):
            raise InvalidRequestError("`session_params.offset` falls inside an image.", "session_params")
        for prompt, sampling in prompts:
            check_cancelled()
            latest = self._prepare(prompt, sampling, history_ids, history_items, mm_inputs)
            if ready and (latest.stop, latest.answer) == (ready[-1].stop, ready[-1].answer):
                # Share equal objects, so that a large batch holds only one copy.
                latest = replace(latest, stop=ready[-1].stop, answer=ready[-1].answer)
            ready.append(latest)
            tokens += sampling.n * len(ready[-1].ids)
            num_logprobs += sampling.n * _count_prompt_logprobs(ready[-1])
            check_limit(_field(prompt.source), tokens, limits.MAX_CALL_TOKENS, "tokens over all samples")
            check_limit("return_logprob", num_logprobs, limits.MAX_CALL_LOGPROBS, "logprobs over all samples")
        return ready

    def tokenize(self, source: str | Conversation, add_special_tokens: bool) -> Sequence[int]:
        require_tokenizer(self.tokenizer, "prompt" if isinstance(source, str) else "messages")
        if isinstance(source, Conversation):
            return self.chat.encode(self.chat.render(source))
        return self.tokenizer.encode_compact(source, add_special_tokens)

    def tokenize_with_images(self, prompt: Prompt, mm_inputs: "MultiModalInputs") -> list[int]:
        assert isinstance(prompt.source, Conversation)
        text, chosen = find_images(self.chat.render(prompt.source), mm_inputs.marker, len(prompt.images))
        check_limit("messages", len(text), limits.MAX_TOKENIZE_SIZE, "characters")
        return mm_inputs.expand(prompt, self.chat.encode(mm_inputs.with_margins(text, chosen)), chosen)[0]

    def detokenize(self, ids: list[int], skip_special_tokens: bool) -> str:
        require_tokenizer(self.tokenizer, "tokens")
        check_token_ids("tokens", ids, self._vocab_size)
        return self.tokenizer.decode(ids, skip_special_tokens=skip_special_tokens)

    def text_only_error(self, field: str, problem: str = "is given") -> InvalidRequestError:
        return InvalidRequestError((Field(field), f" {problem}, but this model takes only text.{self._images_advice}"))

    def _refuse_images(self, prompt: Prompt) -> None:
        if prompt.images:
            raise self.text_only_error("image_data")
        if self._images_advice and isinstance(prompt.source, Conversation) and has_images(prompt.source.messages):
            raise self.text_only_error("messages", "has an image")

    def _prepare(
        self,
        prompt: Prompt,
        sampling: Sampling,
        history: list[int],
        history_items: tuple[MultiModalItem, ...],
        mm_inputs: "MultiModalInputs | None",
    ) -> ProcessedPrompt:
        if mm_inputs is None:
            self._refuse_images(prompt)
        if field := _field_needing_tokenizer(prompt, sampling):
            require_tokenizer(self.tokenizer, field)
        namespace = (prompt.cache_salt, prompt.extra_key) if prompt.cache_salt or prompt.extra_key else ()
        if self._embedding_inputs:
            reranker = self.rerank_inputs if prompt.query else None
            ids, types = (reranker.tokens(prompt), ()) if reranker else self._embedding_inputs.tokens(prompt)
            check_token_ids(_field(prompt.source), ids, self._vocab_size)
            return ProcessedPrompt(ids, StopRule(0), None, namespace, AnswerPlan(), types)
        check_stop_regexes(sampling.stop.regexes)
        mm_inputs = mm_inputs if prompt.images else None
        # An answer about a truncated image would mislead, so prompts with images are never truncated.
        truncate = self._truncate and not (mm_inputs or history_items)
        field = _field(prompt.source)
        ids, starts = self._token_ids(prompt, mm_inputs, truncate)
        if history:
            new_ids = ids
            without_bos = (
                new_ids[1:] if new_ids and new_ids[0] == self._bos else new_ids
            )  # The history has its own BOS.
            ids = history + without_bos
            starts = [start + len(ids) - len(new_ids) for start in starts]
        if not ids:
            raise InvalidRequestError((Field(field), " is empty."))
        ids, stop = self._fit_to_context(ids, sampling, field, truncate)
        check_token_ids(field, ids, self._vocab_size)
        answer, logprobs = self.chat.planner.plan(prompt, sampling, ids), self._logprobs(prompt.logprobs, len(ids))
        if self._is_diffusion:
            diffusion_rules.check_answer(answer.grammar, logprobs)
        stop = replace(stop, shown_tokens=answer.shown_tokens)
        mm_items = history_items + mm_inputs.mm_items(prompt, starts) if mm_inputs else history_items
        return ProcessedPrompt(ids, stop, logprobs, namespace, answer, mm_items=mm_items)

    def _token_ids(
        self, prompt: Prompt, mm_inputs: "MultiModalInputs | None", truncate: bool
    ) -> tuple[list[int], list[int]]:
        """Returns the prompt's token ids and the offset of each multimodal item."""
        source, image_placeholders = prompt.source, None
        if prompt.query and self.rerank_inputs:
            ids = self.rerank_inputs.tokens(prompt)
        elif isinstance(source, list):
            ids = source
        elif not isinstance(source, Conversation):
            ids = self._encode(mm_inputs.with_margins(source, None) if mm_inputs else source, prompt, truncate)
        elif source.ids is not None:
            ids = source.ids
        else:
            if len(source.messages) > self._max_tokens and not truncate:
                raise limits.too_long(self._max_tokens, f"there are {len(source.messages)} ", Field("messages"))
            text = self.chat.render(source)
            if mm_inputs:
                text, image_placeholders = find_images(text, mm_inputs.marker, len(prompt.images))
                text = mm_inputs.with_margins(text, image_placeholders)
            ids = self._encode(text, prompt, truncate)
        return mm_inputs.expand(prompt, ids, image_placeholders) if mm_inputs else (ids, [])

    def _encode(self, text: str, prompt: Prompt, truncate: bool) -> list[int]:
        source = prompt.source
        max_chars = self._max_tokens * limits.MAX_CHARS_PER_TOKEN
        if len(text) > max_chars and not truncate:
            raise limits.too_long(self._max_tokens, Field(_field(source)), f" has {len(text)} characters")
        encode_raw = partial(self.tokenizer.encode, add_special_tokens=prompt.add_special_tokens)
        encode = encode_raw if isinstance(source, str) else self.chat.encode
        if not text:
            return []
        return encode_enough(encode, text[:max_chars], self._max_tokens, truncate, _field(source))

    def _fit_to_context(
        self, ids: list[int], sampling: Sampling, field: str, truncate: bool
    ) -> tuple[list[int], StopRule]:
        """Returns the ids and the stop rule, both fitted to the context length."""
        max_new_tokens, min_new_tokens = sampling.stop.max_new_tokens, sampling.stop.min_new_tokens
        if min_new_tokens > max_new_tokens:
            raise InvalidRequestError(
                (Field("min_new_tokens"), " is above ", Field("max_new_tokens"), f", {max_new_tokens}.")
            )
        limit = self._limits.max_tokens_with(len(ids))
        longest_prompt = limit - min(max_new_tokens, 1)
        if len(ids) > longest_prompt:
            if not truncate:
                raise limits.too_long(limit, Field(field), f" has {len(ids)} tokens, which leaves no room for output")
            ids = ids[:longest_prompt]
        room = limit - len(ids)
        needed, name = (
            (max_new_tokens, "max_new_tokens") if sampling.explicit_length else (min_new_tokens, "min_new_tokens")
        )
        if needed > room and not self._truncate:
            problem = Field(field), f" has {len(ids)} tokens and ", Field(name), f" asks for {needed} more"
            raise limits.too_long(limit, *problem, field=name)
        return ids, replace(
            sampling.stop, max_new_tokens=min(max_new_tokens, room), min_new_tokens=min(min_new_tokens, room)
        )

    def _logprobs(self, asked: LogprobRequest, prompt_tokens: int) -> LogprobOptions | None:
        limit = min(limits.MAX_LOGPROBS_PER_TOKEN, self._vocab_size)
        if not 0 <= asked.top <= limit:
            raise InvalidRequestError((Field("top_logprobs_num"), f" must be from 0 to the limit of {limit}."))
        check_limit("token_ids_logprob", len(asked.token_ids), limits.MAX_LOGPROBS_PER_TOKEN, "ids")
        check_token_ids("token_ids_logprob", asked.token_ids, self._vocab_size)
        if not asked.enabled:
            return None
        if not -1 <= asked.start <= prompt_tokens:
            rule = f" must be from -1 to the prompt's length, {prompt_tokens}."
            raise InvalidRequestError((Field("logprob_start_len"), rule))
        return LogprobOptions(asked.top, asked.token_ids, asked.start if 0 <= asked.start < prompt_tokens else None)


def _added_bos(tokenizer: Tokenizer) -> int | None:
    """Returns the token that the tokenizer puts before every text, if any.

    The config's BOS cannot be used, because some configs give that name to the marker that opens each chat turn.
    """
    first = tokenizer.encode("a")[:1]
    return first[0] if first and first != tokenizer.encode("a", add_special_tokens=False)[:1] else None


def _field(source: PromptSource) -> str:
    """Returns the name of the request field that `source` came from, for error messages."""
    if isinstance(source, Conversation):
        return "messages" if source.ids is None else "input_ids"
    return "text" if isinstance(source, str) else "input_ids"


def _field_needing_tokenizer(prompt: Prompt, sampling: Sampling) -> str | None:
    """Returns the name of a field that needs a tokenizer, if the request uses any."""
    uses = {
        "text": isinstance(prompt.source, str),
        "messages": isinstance(prompt.source, Conversation),
        "stop": sampling.stop.strings,
        "stop_regex": sampling.stop.regexes,
        "return_text_in_logprobs": prompt.logprobs.with_text,
    }
    return next((field for field, used in uses.items() if used), sampling.grammar.kind if sampling.grammar else None)


def _count_prompt_logprobs(prompt: ProcessedPrompt) -> int:
    """Returns the number of logprobs that the request asks for on its prompt.

    Output logprobs are not counted in advance, because most outputs end well before `max_new_tokens`. The output router
    counts them as they arrive.
    """
    options = prompt.logprobs
    if options is None or options.prompt_start is None:
        return 0
    return (len(prompt.ids) - options.prompt_start) * (1 + options.top + len(options.token_ids))
