"""What each route reads and writes. A test watches the handlers, and fails where they do otherwise."""

from collections.abc import Mapping
from typing import Annotated, Any, Final, Literal

from msgspec import Meta, Struct

from headrace.api.http import control, embeddings, native, weights
from headrace.api.http.anthropic.messages import TokenCount
from headrace.api.http.anthropic.request import CountRequest, MessagesRequest
from headrace.api.http.openai.chat_request import ChatRequest
from headrace.api.http.openai.completions_request import CompletionRequest
from headrace.api.http.openai.models import ModelCard, ModelList
from headrace.api.http.openai.responses_request import ResponsesRequest
from headrace.service.admin.profiles import ProfileOptions
from headrace.service.dispatch.sessions import SessionOptions
from headrace.service.pooling.embeddings import EncodeRequest
from headrace.service.pooling.scores import ScoreRequest
from headrace.service.protocol import weight_requests as updates
from headrace.service.protocol.adapter import AdapterName, AdapterResult, AdapterSource
from headrace.service.protocol.call import PauseOptions
from headrace.service.protocol.generate_request import GenerateRequest
from headrace.service.telemetry.overview import Overview

JSON: Final = "application/json"

Content = Mapping[str, object]  # a type for each media type


class Contract(Struct, frozen=True):
    summary: str
    body: type[Struct] | None = None
    reply: Content = {}
    optional: bool = False  # the body may be left out
    upload: bool = False  # the body may be a file in place of JSON
    query: Mapping[str, object] = {}
    refusals: Mapping[int, Content] = {}  # those that are not in the route's error body


def _json(shape: object) -> Content:
    return {JSON: shape}


def _told(shape: object, description: str) -> object:
    return Annotated[shape, Meta(description=description)]


def _weight_call(summary: str, body: type[Struct], **more: Any) -> Contract:
    return Contract(summary, body, _VERDICT, refusals={400: _VERDICT}, **more)


_TEXT: Final[Content] = {"text/plain": str}
_EVENTS: Final[Content] = {"text/event-stream": _told(str, "Server-sent events, if `stream` is true.")}
_OBJECT: Final = _json(dict[str, Any])
_OBJECTS: Final = _json(list[dict[str, Any]])
_ONE_OR_MANY: Final = _json(dict[str, Any] | list[dict[str, Any]])
_ANSWER: Final = {**_OBJECT, **_EVENTS}
_VERDICT: Final = _json(weights.Verdict)
_ADAPTERS: Final = _json(AdapterResult)
_STEERED: Final = _json(control.Acknowledgement)

# By each operation's first path.
CONTRACTS: Final = {
    "/generate": Contract("Continue text or token ids", GenerateRequest, {**_ONE_OR_MANY, **_EVENTS}),
    "/v1/chat/completions": Contract("Answer a conversation, as OpenAI's Chat Completions", ChatRequest, _ANSWER),
    "/v1/completions": Contract("Continue a prompt, as OpenAI's Completions", CompletionRequest, _ANSWER),
    "/v1/responses": Contract("Answer a conversation, as OpenAI's Responses", ResponsesRequest, _ANSWER),
    "/v1/responses/{id}": Contract("Read or delete a stored response", reply=_OBJECT),
    "/v1/messages": Contract("Answer a conversation, as Anthropic's Messages", MessagesRequest, _ANSWER),
    "/v1/messages/count_tokens": Contract("Count a conversation's tokens", CountRequest, _json(TokenCount)),
    "/v1/embeddings": Contract("Embed texts, as OpenAI's Embeddings", embeddings.EmbeddingsRequest, _OBJECT),
    "/encode": Contract("Embed or classify texts", EncodeRequest, _ONE_OR_MANY),
    "/v1/rerank": Contract("Rank documents by how well they match a query", embeddings.RerankRequest, _OBJECTS),
    "/v1/score": Contract("Give the probabilities of label tokens after each item", ScoreRequest, _OBJECT),
    "/v1/models": Contract("List the served model and its adapters", reply=_json(ModelList)),
    "/v1/models/{model:path}": Contract("Describe the served model or an adapter", reply=_json(ModelCard)),
    "/tokenize": Contract("Turn text or messages into token ids", native.TokenizeRequest, _json(native.Tokenized)),
    "/detokenize": Contract("Turn token ids into text", native.DetokenizeRequest, _json(native.Detokenized)),
    "/model_info": Contract("Give the checkpoint's facts and the weight version", reply=_OBJECT),
    "/server_info": Contract("Give the launch arguments and limits, with keys hidden", reply=_OBJECT),
    "/v1/loads": Contract(
        "Report each replica's load",
        reply={**_OBJECT, **_TEXT},
        query={
            "include": _told(str, "The sections to report, with commas between them. By default, all."),
            "dp_rank": _told(int, "Report only this replica."),
            "format": Literal["json", "prometheus"],
        },
    ),
    "/get_load": Contract("Report each replica's load in brief", reply=_OBJECTS),
    "/requests": Contract(
        "Show where each request is, and the paths of recent ones",
        reply=_json(Overview),
        query={
            "rid": _told(str, "Show only this request, or the samples of this batch."),
            "limit": _told(int, "The most requests to show of each list."),
        },
    ),
    "/abort_request": Contract("End requests by id, by prefix or all at once", control.AbortRequest),
    "/flush_cache": Contract(
        "Empty the prefix cache",
        reply=_TEXT,
        query={"timeout": _told(float, "Seconds to wait for the server to be idle.")},
        refusals={400: _TEXT},
    ),
    "/pause_generation": Contract("Stop running steps", PauseOptions, _STEERED, optional=True),
    "/continue_generation": Contract("End a pause", reply=_STEERED),
    "/start_profile": Contract("Start timing the engine's steps", ProfileOptions, _TEXT, optional=True),
    "/stop_profile": Contract("Write the trace of the engine's steps", reply=_TEXT),
    "/update_weights_from_disk": _weight_call("Load new weights from a checkpoint", updates.DiskUpdate),
    "/update_weights_from_tensor": _weight_call(
        "Load new weights from a safetensors file, with the options in the query, or from a pickle in JSON",
        updates.PickledUpdate,
        upload=True,
        query=updates.UpdateOptions.__annotations__,
    ),
    "/update_weights_from_distributed": _weight_call("Receive new weights from a group", updates.GroupUpdate),
    "/init_weights_update_group": _weight_call("Join a trainer's group", updates.GroupOptions),
    "/destroy_weights_update_group": _weight_call("Leave a trainer's group", updates.GroupName, optional=True),
    "/begin_weight_update": _weight_call("Start gathering updates into one", updates.BeginOptions, optional=True),
    "/end_weight_update": _weight_call("Apply the gathered updates", updates.UpdateOptions, optional=True),
    "/update_weight_version": _weight_call("Rename the current weights", updates.Relabelling),
    "/get_weights_by_name": Contract("Read the first rows of a tensor", updates.WeightQuery, _json(list[Any])),
    "/release_memory_occupation": Contract("Give up memory", updates.MemoryOptions, _json(None), optional=True),
    "/resume_memory_occupation": Contract("Take memory back", updates.MemoryOptions, _json(None), optional=True),
    "/load_lora_adapter": Contract("Load a LoRA adapter", AdapterSource, _ADAPTERS, refusals={400: _ADAPTERS}),
    "/unload_lora_adapter": Contract("Unload a LoRA adapter", AdapterName, _ADAPTERS, refusals={400: _ADAPTERS}),
    "/open_session": Contract("Open a session, and give its id", SessionOptions, _json(str | None), optional=True),
    "/close_session": Contract("Close a session", control.CloseSessionRequest),
    "/health": Contract("Say whether the engine is alive", refusals={503: _TEXT}),
    "/ready": Contract("Say whether the server should be sent requests", refusals={503: _TEXT}),
    "/metrics": Contract("Give the metrics in Prometheus's format", reply=_TEXT),
    "/openapi.json": Contract("Give this description", reply=_OBJECT),
    "/": Contract("Give the status page", reply={"text/html": str}),
    "/status/{file}": Contract("Give a script, style sheet or picture of the status page", reply={"*/*": str}),
}
