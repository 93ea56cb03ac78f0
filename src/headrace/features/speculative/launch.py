"""Sets up speculative decoding from the launch arguments, which are validated before the weights are loaded."""

import logging
import time
from collections.abc import Sequence
from typing import Final

from msgspec.structs import replace

from headrace.backends.backend import Backend
from headrace.config.model_args import ModelArgs
from headrace.core.errors import LaunchError
from headrace.core.step import StepRunner
from headrace.features.speculative.costs import DraftCostRatio, StepCosts
from headrace.features.speculative.ngram import NgramDrafter
from headrace.features.speculative.speculator import Drafter, Speculator
from headrace.features.speculative.standalone import STATES_PER_DRAFT, ModelDrafter
from headrace.models.loading.checkpoint import find_tokenizer, open_checkpoint
from headrace.models.weights.storage import LOAD_TIME_SCHEMES
from headrace.runner.device import resolve_device
from headrace.runner.limits import max_draft_tokens
from headrace.runner.load import NO_FOOTPRINT, ModelLoader, footprint, load_model
from headrace.runner.model import LoadedModel
from headrace.text.tokenizer import load_tokenizer

logger = logging.getLogger(__name__)

# An initial estimate of the knee of the cost curve: the token count at which a step becomes compute-bound.
_KNEES: Final = {"cpu": 6.0, "cuda": 128.0}
_GPU_GRAPH_BYTES: Final = 1 << 30  # the memory for the draft model's CUDA graphs and buffers
# Only one token in this many is compared, because two vocabularies that differ do so throughout.
_COMPARED_EVERY: Final = 16
# A draft model with recurrent state needs state slots for each request that it drafts for, so it serves at most this
# many at once. Drafting gains little in a larger batch.
_MAX_RECURRENT_DRAFTS: Final = 16


def load_models(args: ModelArgs, backend: Backend | None = None, load: ModelLoader = load_model) -> list[LoadedModel]:
    """Returns the target model, which `load` loads, followed by the draft model if there is one."""
    if (args.speculative_algorithm == "STANDALONE") != bool(args.speculative_draft_model_path):
        raise LaunchError("--speculative-algorithm STANDALONE and --speculative-draft-model-path need each other")
    if not args.speculative_draft_model_path:
        return [load(args, backend, NO_FOOTPRINT)]
    draft = ModelArgs(
        model_path=args.speculative_draft_model_path,
        dtype=args.dtype,
        quantization=args.quantization if args.quantization in LOAD_TIME_SCHEMES else None,
        kv_cache_dtype=args.kv_cache_dtype,
        load_format="dummy" if args.load_format == "dummy" else "auto",
        skip_tokenizer_init=True,
        language_model_only=True,
    )
    context = _check_draft(args, draft)
    state_slots = STATES_PER_DRAFT * min(args.max_running_requests or _MAX_RECURRENT_DRAFTS, _MAX_RECURRENT_DRAFTS)
    size = footprint(draft, state_slots)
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
    return [model, load_model(draft, model.backend, state_slots=state_slots)]


def with_speculation(args: ModelArgs, runner: StepRunner, models: Sequence[LoadedModel]) -> StepRunner:
    """Wraps the target model's runner in a `Speculator`, if speculative decoding is on."""
    if not max_draft_tokens(args):
        return runner
    return Speculator(runner, _drafter(*models), StepCosts(_KNEES[models[0].info.device]), time.perf_counter)


def _drafter(model: LoadedModel, draft: LoadedModel | None = None) -> Drafter:
    if draft is None:
        return NgramDrafter()
    target_info, draft_info = model.info.model, draft.info.model
    cost_ratio = DraftCostRatio(draft_info.weight_bytes / target_info.weight_bytes)
    return ModelDrafter(
        draft, draft.info.limits, min(target_info.vocab_size, draft_info.vocab_size), cost_ratio, time.perf_counter
    )


def _check_draft(args: ModelArgs, draft: ModelArgs) -> int:
    """Checks that the draft model suits the target model, and returns the draft model's context length."""
    target, config = open_checkpoint(args).config, open_checkpoint(draft).config
    if config.embedding:
        raise LaunchError(f"the draft model {draft.model_path} is an embedding model")
    if config.architecture.diffusion:
        raise LaunchError(f"the draft model {draft.model_path} is a diffusion model")
    if args.skip_tokenizer_init or args.tokenizer_path or args.load_format == "dummy":
        agree = config.architecture.vocab_size == target.architecture.vocab_size
    else:
        agree = _same_vocabulary(args, draft)
    if not agree:
        raise LaunchError(f"the draft model {draft.model_path} does not have the vocabulary of {args.model_path}")
    return config.architecture.rope.context_length


def _same_vocabulary(args: ModelArgs, draft: ModelArgs) -> bool:
    """Compares a sample of the vocabularies. Models of one family may differ in special tokens and padding."""
    target_vocab, draft_vocab = (load_tokenizer(str(find_tokenizer(each))) for each in (args, draft))
    tokens = (
        set(range(0, min(target_vocab.vocab_size, draft_vocab.vocab_size), _COMPARED_EVERY)) - target_vocab.special_ids
    )
    return all(target_vocab.token_bytes(token) == draft_vocab.token_bytes(token) for token in tokens)
