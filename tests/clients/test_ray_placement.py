import pytest

from headrace.config.flags import build_args
from headrace.core.errors import LaunchError
from headrace.ray.placement import resources


def test_a_worker_asks_for_its_threads_or_a_gpu_for_each_rank():
    on_cpu = build_args(model_path="m", device="cpu", threads=8, dp_size=2, host_memory=1 << 30)
    assert resources(on_cpu) == {"num_cpus": 8, "memory": 1 << 30}
    assert resources(build_args(model_path="m", device="cuda", tp_size=2, dp_size=3)) == {"num_gpus": 6, "num_cpus": 7}


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({}, "what a worker needs"),
        ({"device": "cpu"}, "threads"),
        ({"device": "cuda", "nnodes": 2}, "--nnodes"),
        ({"device": "cuda", "disaggregation_mode": "decode"}, "--disaggregation-mode"),
    ],
)
def test_what_ray_cannot_place_is_refused(flags, cause):
    with pytest.raises(LaunchError, match=cause):
        resources(build_args(model_path="m", **flags))
