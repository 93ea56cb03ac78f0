"""From launch arguments to a runner that speculates. Whatever can be refused is refused before weights are read."""

import logging
import time
from collections.abc import Sequence
from typing import Final

from msgspec.structs import replace

from headrace.backends.backend import Backend
from headrace.config.server_args import ServerArgs
from headrace.core.errors import LaunchError
from headrace.core.step import StepRunner
from headrace.features.speculative.costs import Share, StepCosts
from headrace.features.speculative.ngram import NgramDrafter
from headrace.features.speculative.speculator import Drafter, Speculator
from headrace.features.speculative.standalone import ModelDrafter
from headrace.models.loading.checkpoint import find_tokenizer, open_checkpoint
from headrace.runner.device import resolve_device
from headrace.runner.load import NOTHING, Load, footprint, load_model
from headrace.runner.model import LoadedModel
from headrace.text.tokenizer import load_tokenizer

logger = logging.getLogger(__name__)

_DEFAULT_VERIFIED_TOKENS: Final = 16
_MOST_VERIFIED_TOKENS: Final = 64  # more would gain nothing, and the pages lent for them would evict cached ones
# About where a step's arithmetic begins to outlast reading the weights. Only a first guess.
_KNEES: Final = {"cpu": 6.0, "cuda": 128.0}
_GPU_GRAPH_BYTES: Final = 1 << 30  # for a second model's graphs and buffers
_COMPARED_EVERY: Final = 16  # tokens; two vocabularies that differ do so all over


def max_draft_tokens(args: ServerArgs) -> int:
    """As in SGLang, the flag also counts the token that a step starts from."""
    verified = min(args.speculative_num_draft_tokens or _DEFAULT_VERIFIED_TOKENS, _MOST_VERIFIED_TOKENS)
    return verified - 1 if args.speculative_algorithm else 0


def load_models(args: ServerArgs, backend: Backend | None = None, load: Load = load_model) -> list[LoadedModel]:
    """The served model, which `load` loads, then its draft model if it has one."""
    if (args.speculative_algorithm == "STANDALONE") != bool(args.speculative_draft_model_path):
        raise LaunchError("--speculative-algorithm STANDALONE and --speculative-draft-model-path need each other")
    if args.speculative_algorithm and open_checkpoint(args).config.embedding:
        raise LaunchError("an embedding model writes no tokens, so it has no use for --speculative-algorithm")
    if not args.speculative_draft_model_path:
        return [load(args, backend, NOTHING)]
    draft = ServerArgs(
        model_path=args.speculative_draft_model_path,
        dtype=args.dtype,
        quantization=args.quantization,
        kv_cache_dtype=args.kv_cache_dtype,
        load_format="dummy" if args.load_format == "dummy" else "auto",
        skip_tokenizer_init=True,
    )
    context = _check_draft(args, draft)
    size = footprint(draft)
    graphs = _GPU_GRAPH_BYTES if resolve_device(args) == "cuda" else 0
    model = load(args, backend, replace(size, weights=size.weights + graphs))
    limits = model.info.limits
    logger.info("Loading the draft model, with the same limits")
    draft = replace(
        draft,
        context_length=min(context, limits.context_length),
        max_total_tokens=limits.max_total_tokens,
        swa_full_tokens_ratio=1.0,
        max_running_requests=limits.max_running_requests,
        chunked_prefill_size=limits.chunked_prefill_size,
    )
    return [model, load_model(draft, model.backend)]


def speculating(args: ServerArgs, runner: StepRunner, models: Sequence[LoadedModel]) -> StepRunner:
    """`runner` runs the served model."""
    if not max_draft_tokens(args):
        return runner
    return Speculator(runner, _drafter(*models), StepCosts(_KNEES[models[0].info.device]), time.perf_counter)


def _drafter(model: LoadedModel, draft: LoadedModel | None = None) -> Drafter:
    if draft is None:
        return NgramDrafter()
    served, own = model.info.model, draft.info.model
    share = Share(own.weight_bytes / served.weight_bytes)
    return ModelDrafter(draft, draft.info.limits, min(served.vocab_size, own.vocab_size), share, time.perf_counter)


def _check_draft(args: ServerArgs, draft: ServerArgs) -> int:
    """Returns its context length."""
    config = open_checkpoint(draft).config
    if open_checkpoint(args).config.architecture.answer_window:  # a draft model keeps whole texts in the same pages
        raise LaunchError(
            f"{args.model_path} keeps only a window of an answer's KV, so it takes no STANDALONE draft model; use NGRAM"
        )
    if config.embedding:
        raise LaunchError(f"the draft model {draft.model_path} is an embedding model")
    if config.architecture.blocks:
        raise LaunchError(f"the draft model {draft.model_path} is a diffusion model")
    if args.skip_tokenizer_init or args.tokenizer_path or args.load_format == "dummy":
        agree = config.architecture.vocab_size == open_checkpoint(args).config.architecture.vocab_size
    else:
        agree = _spell_alike(args, draft)
    if not agree:
        raise LaunchError(f"the draft model {draft.model_path} does not have the vocabulary of {args.model_path}")
    return config.architecture.rope.context_length


def _spell_alike(args: ServerArgs, draft: ServerArgs) -> bool:
    """The models of one family may still differ in their special tokens, and in padding."""
    served, own = (load_tokenizer(str(find_tokenizer(each))) for each in (args, draft))
    tokens = set(range(0, min(served.vocab_size, own.vocab_size), _COMPARED_EVERY)) - served.special_ids
    return all(served.token_bytes(token) == own.token_bytes(token) for token in tokens)
