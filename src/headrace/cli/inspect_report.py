"""Writes the report of `headrace inspect`."""

from collections.abc import Iterator
from typing import Final

from msgspec.structs import replace

from headrace.config.model_args import ModelArgs
from headrace.core.cache_group import CacheKind
from headrace.models.vision.encoder import reads_images
from headrace.models.weights.storage import precision_of
from headrace.runner.device import resolve_device
from headrace.runner.limits import format_bytes
from headrace.runner.requirements import Requirements, find_requirements, usable_memory, weightless_args
from headrace.service.chat.chat_model import ChatModel
from headrace.text.tokenizer import has_tokenizer, load_tokenizer

Row = tuple[str, ...]

# The flags of each precision that the report compares with the one that the command line gives.
_PRECISIONS: Final = {"--quantization int8": "int8", "--quantization int4": "int4"}


def report(args: ModelArgs) -> str:
    """Returns the report. Raises `LaunchError`, with the reason, if the model is not supported."""
    with weightless_args(args) as weightless:
        needs = find_requirements(weightless)
        facts = [*_model_rows(needs), *_cache_rows(needs), *_chat_rows(weightless, needs)]
    memory = usable_memory(args)
    facts.append(("This machine", _machine(args, memory)))
    return f"{args.model_path} is supported.\n\n{_table(facts)}\n\n{_table(_precision_rows(args, needs, memory))}"


def _model_rows(needs: Requirements) -> Iterator[Row]:
    config, architecture = needs.config, needs.config.architecture
    count = needs.num_parameters
    parameters = f"{count / 1e9:,.1f} billion" if count >= 999.5e6 else f"{count / 1e6:.3g} million"
    yield "Architecture", f"{config.name}, {architecture.num_hidden_layers} layers, {parameters} parameters"
    method = architecture.quantization_config.get("quant_method")
    yield "Format", needs.format + (f", quantized with {method}" if method else "")
    if config.embedding:
        yield "Serves", "scores" if config.embedding.labels else "embeddings"
    elif needs.images:
        yield "Serves", "text, from text and images"
    elif reads_images(architecture):
        yield "Serves", "text. Images were not checked, and the sizes leave out the vision encoder"
    else:
        yield "Serves", "text"
    if config.embedding and (default := config.embedding.max_tokens) < needs.model_context:
        yield "Context", f"{default:,} tokens, or up to {needs.model_context:,} with --context-length"
    else:
        yield "Context", f"{needs.model_context:,} tokens"


def _cache_rows(needs: Requirements) -> Iterator[Row]:
    whole = sum(cost.bytes_per_token for cost in needs.costs if cost.kind is not CacheKind.SLIDING_WINDOW)
    windows = [
        f", and {cost.bytes_per_token:,} more for each of the last {cost.window:,} tokens"
        for cost in needs.costs
        if cost.kind is CacheKind.SLIDING_WINDOW
    ]
    yield "KV cache", f"{whole:,} bytes per token{''.join(windows)}"
    if state_bytes := sum(group.bytes_per_slot for group in needs.kv.groups):
        yield "Recurrent state", f"{format_bytes(state_bytes)} per request, and for each cached checkpoint"


def _chat_rows(args: ModelArgs, needs: Requirements) -> Iterator[Row]:
    if (path := needs.tokenizer) is None or (path.is_dir() and not has_tokenizer(path)):
        yield "Chat format", "unknown, because there is no tokenizer"
        return
    tokenizer = load_tokenizer(str(path))
    if needs.config.embedding:
        return
    chat = ChatModel(args, str(path), tokenizer, needs.images)
    if not chat.template_source:
        yield "Chat format", "none, so chat needs --chat-template"
        return
    yield "Chat format", chat.format_summary


def _machine(args: ModelArgs, memory: int | None) -> str:
    if resolve_device(args) == "cpu":
        devices = "CPU" if args.nnodes == 1 else f"{args.nnodes} machines like it"
    else:
        devices = "one GPU" if args.tp_size == 1 else f"{args.tp_size} GPUs"
    return f"{devices}, {'unknown memory' if memory is None else f'{format_bytes(memory)} available'}"


def _precision_rows(args: ModelArgs, needs: Requirements, memory: int | None) -> list[Row]:
    """Returns a row for the precision in `args`, and one for each other precision that needs less memory."""
    given = "As the flags ask" if args.quantization or args.dtype != "auto" else "As published"
    choices = {given: args} | {name: replace(args, quantization=scheme) for name, scheme in _PRECISIONS.items()}
    rows: list[Row] = [("Precision", "Weights", "Context that fits")]
    smallest = None
    for name, choice in choices.items():
        size = needs.weight_bytes(precision_of(choice))
        if smallest is not None and size > 0.95 * smallest:
            continue
        smallest, tokens = size, None if memory is None else needs.context_that_fits(choice, memory)
        fit = "unknown" if tokens is None else f"{tokens:,} tokens" if tokens else "does not fit"
        rows.append((name, format_bytes(size), fit))
    return rows


def _table(rows: list[Row]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("   ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
