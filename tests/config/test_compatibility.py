"""Every row of the compatibility table. Each feature's own tests cover its refusals in a real launch."""

import pytest

from headrace.config.compatibility import EXCLUSIONS, Feature, Trait, check_compatibility
from headrace.config.flags import build_args
from headrace.core.errors import LaunchError

FLAGS = {
    Feature.SPECULATION: {"speculative_algorithm": "NGRAM"},
    Feature.DRAFT_MODEL: {"speculative_algorithm": "STANDALONE", "speculative_draft_model_path": "absent"},
    Feature.HICACHE: {"enable_hierarchical_cache": True, "hicache_storage_size": 0},
    Feature.HISPARSE: {"enable_hisparse": True},
    Feature.DISAGGREGATION: {"disaggregation_mode": "decode"},
    Feature.TENSOR_PARALLEL: {"tp_size": 2},
    Feature.DATA_PARALLEL: {"dp_size": 2},
    Feature.MULTI_NODE: {"nnodes": 2},
    Feature.INT8_KV: {"kv_cache_dtype": "int8"},
    Feature.NO_PREFIX_CACHE: {"disable_radix_cache": True},
    Feature.PREFILL_VERSIONS: {"enable_prefill_weight_versions": True},
}


def check(*sides):
    flags = {name: value for side in sides for name, value in FLAGS.get(side, {}).items()}
    traits = {side for side in sides if isinstance(side, Trait)}
    if Feature.HISPARSE in sides and Trait.NO_INDEXER not in traits:
        traits.add(Trait.INDEXER)
    check_compatibility(build_args(model_path="absent", **flags), traits, "TheModel", on_cuda=Feature.CUDA in sides)


@pytest.mark.parametrize("row", EXCLUSIONS, ids=lambda row: f"{row.first.name}-{row.second.name}")
def test_each_side_passes_alone_and_the_pair_is_refused_by_name(row):
    check(row.first)
    check(row.second)
    with pytest.raises(LaunchError) as refusal:
        check(row.first, row.second)
    message = str(refusal.value)
    assert row.first.value in message and row.second.value in message and row.reason in message
    assert ("TheModel" in message) == (isinstance(row.first, Trait) or isinstance(row.second, Trait))


def test_features_that_no_row_pairs_go_together():
    check(Feature.DRAFT_MODEL, Feature.HICACHE, Feature.DISAGGREGATION, Feature.TENSOR_PARALLEL, Feature.CUDA)
