from grpc import StatusCode
from smg_grpc_proto.generated import common_pb2 as common
from smg_grpc_proto.generated import sglang_scheduler_pb2 as pb

from tests.api.grpc.worker import endless, ends_with
from tests.support.adapters import write_adapter
from tests.support.server import TIMEOUT, wait_until

PROMPT = list(range(100, 120))
GREEDY = {"temperature": 0, "max_new_tokens": 4, "ignore_eos": True}


def loaded(worker):
    return list(worker.stub.ListLoadedLoRAAdapters(pb.ListLoadedLoRAAdaptersRequest()).loaded_adapters)


def test_an_adapter_is_loaded_used_and_unloaded_under_the_callers_id(worker, tiny_model, tmp_path):
    stub, named = worker.stub, {"lora_name": "a", "lora_id": "minted"}
    source = named | {"lora_path": write_adapter(tmp_path, tiny_model), "pinned": True}
    assert stub.LoadLoRAAdapter(pb.LoadLoRAAdapterRequest(**source)).loaded_lora_ids == ["minted"]
    again = stub.LoadLoRAAdapter(pb.LoadLoRAAdapterRequest(**source))
    assert not again.success and "already loaded" in again.message
    assert loaded(worker) == [pb.LoadedLoRAAdapter(**source)]
    assert stub.GetLoads(pb.GetLoadsRequest()).loads[0].lora.slots_used == 1

    assert stub.FlushCache(common.FlushCacheRequest(timeout_s=TIMEOUT)).success
    plain, adapted = (worker.complete(PROMPT, lora_id=lora_id) for lora_id in ("", "minted"))
    over_http = worker.generate(input_ids=PROMPT, sampling_params=GREEDY, lora_path="a")
    assert plain.output_ids != adapted.output_ids == over_http["output_ids"]
    assert (adapted.cached_tokens, over_http["meta_info"]["cached_tokens"]) == (0, 16)
    feed = stub.SubscribeKvEvents(common.SubscribeKvEventsRequest(), TIMEOUT)
    stored = [event.stored for event in next(feed).events if event.HasField("stored")]
    feed.cancel()
    assert sorted((each.lora_name, each.cache_salt) for each in stored) == [("", ""), ("a", "")]
    assert stored[0].blocks[0].block_hash != stored[1].blocks[0].block_hash

    assert not stub.UnloadLoRAAdapter(pb.UnloadLoRAAdapterRequest(lora_name="a", lora_id="other")).success
    stream = stub.Generate(endless(stream=True, lora_id="minted"))
    next(stream)
    unloading = stub.UnloadLoRAAdapter.future(pb.UnloadLoRAAdapterRequest(**named))
    wait_until(lambda: not loaded(worker))
    with ends_with(StatusCode.INVALID_ARGUMENT, "`lora_id`"):
        worker.complete(lora_id="minted")
    assert worker.running() == 1 and not unloading.done()
    stream.cancel()
    assert unloading.result() == pb.UnloadLoRAAdapterResponse(success=True)
