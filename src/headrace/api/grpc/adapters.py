"""The gRPC methods that load, unload and list LoRA adapters."""

from typing import Any

from google.protobuf.json_format import MessageToDict
from smg_grpc_proto.generated import sglang_scheduler_pb2 as pb

from headrace.api.grpc.rpc import Rpc
from headrace.service.protocol.adapter import AdapterName, AdapterResult, AdapterSource
from headrace.service.protocol.parsing import parse_decoded


async def load(rpc: Rpc, request: pb.LoadLoRAAdapterRequest) -> pb.LoadLoRAAdapterResponse:
    source = parse_decoded(MessageToDict(request, preserving_proto_field_name=True), AdapterSource)
    return pb.LoadLoRAAdapterResponse(**_response_fields(rpc, await rpc.service.adapters.load(source)))


async def unload(rpc: Rpc, request: pb.UnloadLoRAAdapterRequest) -> pb.UnloadLoRAAdapterResponse:
    adapter_name = parse_decoded(MessageToDict(request, preserving_proto_field_name=True), AdapterName)
    return pb.UnloadLoRAAdapterResponse(**_response_fields(rpc, await rpc.service.adapters.unload(adapter_name)))


async def list_loaded(rpc: Rpc, _: pb.ListLoadedLoRAAdaptersRequest) -> pb.ListLoadedLoRAAdaptersResponse:
    response = pb.ListLoadedLoRAAdaptersResponse()
    for name, adapter in rpc.service.adapters.loaded.items():
        source = adapter.source
        response.loaded_adapters.add(
            lora_id=adapter.id, lora_name=name, lora_path=source.lora_path, pinned=source.pinned
        )
    return response


def _response_fields(rpc: Rpc, result: AdapterResult) -> dict[str, Any]:
    ids = [adapter.id for adapter in rpc.service.adapters.loaded.values()]
    return {"success": result.success, "message": result.error_message, "loaded_lora_ids": ids}
