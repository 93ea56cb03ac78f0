from tests.support.checkpoints import FAMILIES, TINY_LLAMA, random_weights, write_checkpoint
from tests.support.server import Server

BODY = {"input_ids": list(range(3, 103)), "sampling_params": {"max_new_tokens": 2}}


def test_the_metrics_show_both_pools_and_where_tokens_came_from(tmp_path):
    config = TINY_LLAMA | {"vocab_size": 256} | FAMILIES["gemma3"]
    model = write_checkpoint(tmp_path, config, random_weights(config))
    hicache_flags = ["--enable-hierarchical-cache", "--hicache-ratio", 2, "--hicache-storage-size", 0]
    with Server(model, "--skip-tokenizer-init", "--max-total-tokens", 256, "--threads", 1, *hicache_flags) as server:
        server.generate(**BODY)
        server.post("/flush_cache?timeout=60", {})
        for _ in range(2):
            server.generate(**BODY)
        read = server.metrics()
    assert [read("cached_tokens_total", cache_source=source) for source in ("device", "host")] == [96, 96]
    assert [read(name) for name in ("swa_token_usage", "full_token_usage", "num_restoring_queue_reqs")] == [0, 0, 0]
