"""`Embed`: returns the embedding of one input, or the rerank score of one query and document."""

from smg_grpc_proto.generated import sglang_scheduler_pb2 as pb

from headrace.api.grpc.rpc import Rpc
from headrace.api.grpc.token_ids import id_list
from headrace.core.errors import InvalidRequestError
from headrace.service.pooling import embeddings
from headrace.service.pooling.embeddings import EmbeddingOptions
from headrace.service.protocol.call import Prompt
from headrace.service.protocol.limits import MAX_LIST_ITEMS, check_limit
from headrace.service.protocol.unimplemented_fields import unsupported
from headrace.service.resources.workers import InputSize


async def embed(rpc: Rpc, request: pb.EmbedRequest) -> pb.EmbedResponse:
    service = rpc.service
    model = embeddings.cross_encoder(service) if request.is_cross_encoder else embeddings.embedding_model(service)
    # Protobuf cannot tell 0 from unset in this message's `data_parallel_rank`, so 0 is treated as unset.
    options = EmbeddingOptions(rid=request.request_id or None, routed_dp_rank=request.data_parallel_rank or None)
    prompt = await service.workers.run(lambda: _prompt(request, options), InputSize(cheap_values=rpc.request_bytes))
    embedded = await embeddings.embed(
        service, options, sizes=[rpc.request_bytes], prompt_at=lambda _: prompt, batch=False
    )
    (vector,) = embedded.vectors
    values = [embeddings.relevance(float(vector[0]), model.sigmoid)] if request.is_cross_encoder else vector.tolist()
    return pb.EmbedResponse(embedding=values, embedding_dim=len(values), prompt_tokens=embedded.prompt_tokens)


def _prompt(request: pb.EmbedRequest, options: EmbeddingOptions) -> Prompt:
    if request.mm_inputs.ByteSize():
        raise unsupported("mm_inputs")
    ids, types = request.tokenized.input_ids, request.token_type_ids
    check_limit("input_ids", max(len(ids), len(types)), MAX_LIST_ITEMS, "items")
    if ids or not request.texts:
        return options.to_prompt(id_list(ids), token_types=types)
    if not request.is_cross_encoder or len(request.texts) != 2 or not request.texts[0]:
        raise InvalidRequestError("`texts` must be a query and a document, with `is_cross_encoder`.", "texts")
    return options.to_prompt(request.texts[1], query=request.texts[0])
