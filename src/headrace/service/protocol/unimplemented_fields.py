"""Which unimplemented request fields of SGLang, vLLM and llama-server are refused, and which are ignored.

A field that a request's struct declares works, whatever these tables say. `docs/coming-from-sglang.md` lists them.
"""

from collections.abc import Iterator, Mapping
from typing import Any, Final

from msgspec import Struct

from headrace.core.errors import Field, InvalidRequestError

Defaults = tuple[object, ...]

_BLANK: Final[Defaults] = (None, "", [], {})


class UnimplementedFields(Struct, frozen=True):
    # These fields would change the result, so only a blank value or one of their defaults is accepted.
    # A dotted name is a key inside an object, or inside each object of a list.
    refused: Mapping[str, Defaults]
    # These fields change no result, or matter only together with a refused field.
    ignored: frozenset[str]

    def __or__(self, other: "UnimplementedFields") -> "UnimplementedFields":
        return UnimplementedFields({**self.refused, **other.refused}, self.ignored | other.ignored)

    def __contains__(self, name: str) -> bool:
        return name in self.refused or name in self.ignored

    def check(self, fields: Mapping[str, Any], declared: tuple[str, ...] = ()) -> None:
        for name, defaults in self.refused.items():
            head, *path = name.split(".")
            if head not in fields or name in declared:
                continue
            if not all(_is_neutral(value, defaults) for value in _values_at(fields[head], path)):
                raise unsupported(name)


def unsupported(name: str) -> InvalidRequestError:
    return InvalidRequestError((Field(name), " asks for something that this server does not support on this route."))


def _values_at(value: object, path: list[str]) -> Iterator[object]:
    if not path:
        yield value
        return
    for item in value if isinstance(value, list) else [value]:
        if isinstance(item, dict) and path[0] in item:
            yield from _values_at(item[path[0]], path[1:])


def _is_neutral(value: object, defaults: Defaults) -> bool:
    """Whether `value` is blank or one of the defaults. A list is neutral if all its items are.

    False counts as blank, unless the field is on by default.
    """
    if isinstance(value, dict):
        value = {key: item for key, item in value.items() if item is not None}
    if value in (*_BLANK, *defaults) or (value is False and not any(default is True for default in defaults)):
        return True
    return isinstance(value, list) and all(_is_neutral(item, defaults) for item in value)


def _table(refused: str = "", ignored: str = "", defaults: Mapping[str, Defaults] = {}) -> UnimplementedFields:
    """Builds a table from names that are separated by whitespace. The fields in `defaults` are refused too."""
    return UnimplementedFields({**dict.fromkeys(refused.split(), ()), **defaults}, frozenset(ignored.split()))


_SAMPLER_ORDER: Final = ["penalties", "dry", "top_n_sigma", "top_k", "typ_p", "top_p", "min_p", "xtc", "temperature"]

# Every route that runs the model or its tokenizer.
INPUTS: Final = _table(
    refused="""
        audio_data chat_template decision_layout document embed_overrides image_data images_config input_embeds lora
        lora_id max_dynamic_patch media_io_kwargs min_dynamic_patch mm_inputs mm_processor_kwargs
        multi_item_delimiter_indices positional_embed_overrides prompt_embeds token_indices_to_pool video_data
    """,
    defaults={"modalities": ("text", "image", "multi-images")},
    ignored="""
        background embed_override_token_id external_trace_header http_worker_ipc log_metrics model received_time
        request_id routing_key user
    """,
)

# Every route that generates, and `sampling_params`.
SAMPLING: Final = _table(
    refused="""
        allowed_token_ids bad_words custom_logit_processor ebnf_full_assistant ec_transfer_params grammar grammar_lazy
        guided_choice guided_grammar guided_json guided_regex guided_whitespace_pattern include_stop_str_in_output
        kv_transfer_params logprob_token_ids post_sampling_probs preserved_tokens prompt_logprobs
        reasoning_budget_end_tag reasoning_budget_end_tags reasoning_budget_message reasoning_budget_start_tag
        response_fields return_bytes return_cached_tokens_details return_entropy return_flat_raw_output_top_logprobs
        return_flat_raw_sampling_mask return_flat_raw_top_logprobs return_hidden_states return_indexer_topk
        return_input_ids_in_sglext return_mm_kwargs return_output_ids_in_sglext return_prompt_text return_routed_experts
        return_sampling_mask return_spec_tokens_details return_token_offsets return_tokens_as_token_ids
        return_weight_versions stop_regex_strs stop_strs structured_outputs suffix truncate_prompt_tokens
        use_beam_search vllm_xargs watermarking
    """,
    defaults={
        **dict.fromkeys(("beam_width", "best_of", "n_cmpl", "repeat_penalty", "typical_p"), (1,)),
        **dict.fromkeys(("dry_multiplier", "dynatemp_range", "mirostat", "n_indent", "n_probs"), (0,)),
        **dict.fromkeys(("xtc_probability", "repetition_detection.max_pattern_size"), (0,)),
        **dict.fromkeys(("adaptive_target", "n_predict", "reasoning_budget_tokens"), (-1,)),
        **dict.fromkeys(("thinking_budget_tokens", "thinking_token_budget"), (-1,)),
        **dict.fromkeys(("t_max_predict_ms", "top_n_sigma"), (-1, 0)),
        # These grammar fields work on the routes that declare them. Anywhere else they are refused, because ignoring
        # one would leave the output unconstrained.
        **dict.fromkeys(("ebnf", "json_schema", "regex", "structural_tag"), ()),
        "response_format": ({"type": "text"},),
        "min_keep": (0, 1),
        "samplers": (_SAMPLER_ORDER, "edskypmxt"),
        "sampling_logprobs_mode": ("selected",),
        "watermark": ({"enabled": False},),
    },
    ignored="""
        adaptive_decay backend_sampling cache_prompt custom_labels dry_allowed_length dry_base dry_penalty_last_n
        dry_sequence_breakers dynatemp_exponent grammar_triggers guided_decoding_backend id_slot is_normalized
        length_penalty mirostat_eta mirostat_tau mm_payload n_cache_reuse n_discard n_keep reasoning_control
        repetition_detection return_flat_raw_sampling_mask_b64 return_flat_raw_top_logprobs_b64 return_progress
        return_tokens routed_experts_prompt_start routed_experts_start_len session_id spaces_between_special_tokens
        speculative.n_max speculative.n_min speculative.ngram_min_hits speculative.ngram_size_m speculative.ngram_size_n
        speculative.p_min speculative.type sse_ping_interval stop_regex_max_len stop_str_max_len timings_per_token
        truncation_side use_audio_in_video verbose video_config xtc_threshold
    """,
)

# `/generate` and `Engine.generate`.
NATIVE: Final = _table(
    refused="encoder_handoff encoder_urls image_max_dynamic_patch mm_content_hashes token_ids_logprob_rows",
    defaults={"bidir_prefix_len": (-1,)},
    ignored="""
        bootstrap_pair_key conversation_id decode_tp_size kv_hints mm_hashes mm_routing_labels need_wait_for_mm_inputs
        no_logs num_items_assigned video_max_dynamic_patch
    """,
)

# The routes that render a conversation.
CONVERSATION: Final = _table(
    refused="""
        add_special_tokens audio doc_split_options documents echo extra_params functions
        messages.content.image_url.max_dynamic_patch messages.content.image_url.max_long_side_pixel
        messages.content.image_url.min_dynamic_patch messages.tools task web_search_options
    """,
    defaults={"function_call": ("auto", "none")},
)

# Chat, completions and Responses.
OPENAI: Final = _table(
    refused="""
        messages.output_config stream_options.include_internal_content structured_outputs.disable_additional_properties
        structured_outputs.disable_any_whitespace structured_outputs.whitespace_pattern
    """,
    defaults={"include_reasoning": (True,)},
    ignored="""
        metadata prompt_cache_key prompt_cache_options prompt_cache_retention safety_identifier service_tier store
        verbosity
    """,
)

COMPLETIONS: Final = _table(refused="continue_final_message", ignored="reasoning_format")

RESPONSES: Final = _table(
    refused="""
        context_management continue_final_message conversation enable_response_messages logprobs
        previous_input_messages prompt prompt_cache_options.prewarm
    """,
    defaults={"add_generation_prompt": (True,), "reasoning_format": ("auto", "deepseek"), "top_logprobs": (0,)},
    ignored="max_tool_calls",
)

MESSAGES: Final = _table(refused="mcp_servers", ignored="betas context_management metadata service_tier")

# Embeddings, reranking and scores.
POOLING: Final = _table(
    refused="""
        content data_1 data_2 documents embedding_max_tokens instruct instruction is_cross_encoder_request
        item_embed_overrides messages queries query_embed_overrides relevant_spans return_pooled_hidden_states
        return_prompt_token_ids return_token_logprobs score_extraction_token text_1 text_2 texts truncate_prompt_tokens
    """,
    defaults={
        **dict.fromkeys(("add_special_tokens", "embedding_add_special_tokens", "use_activation"), (True,)),
        **dict.fromkeys(("max_tokens_per_doc", "max_tokens_per_query"), (0,)),
        "embd_normalize": (2,),
        "embed_dtype": ("float32",),
        "embedding_truncate": ("NONE",),
        "encoding_format": ("float",),
        "endianness": ("native", "little"),
        "padding": ("do_not_pad",),
        "truncation_side": ("right",),
    },
    ignored="add_generation_prompt chat_template_kwargs continue_final_message sampling_params",
)

# `/tokenize`. It accepts the body of a chat request, and ignores the sampling fields, which do not affect the prompt.
TOKENIZE: Final = _table(
    refused="messages.output_config return_token_strs truncate_prompt_tokens with_pieces",
    defaults={"parse_special": (True,)},
)

# Every other route: aborts, pauses, sessions, profiles, weights, adapters and `/detokenize`.
CONTROL: Final = _table(
    refused="detailed_annotations is_3d_lora_weight load_inplace request_ids",
    defaults={"selector": ("all", "target")},
    ignored="""
        abort_message control_id finished_reason from_non_owner http_worker_ipc is_async keep_pause lora_int_id manifest
        model prefill_weight_versions recapture_cuda_graph req_type rid token_step torch_empty_cache weight_versions
    """,
)
