"""Works out the Ray resources that one worker needs."""

from typing import Final

from headrace.config.flags import flags, format_flag, public_args
from headrace.config.model_args import ModelArgs
from headrace.core.errors import LaunchError

# These flags cannot be used under Ray. Ray itself chooses a worker's machine and GPUs, and a worker can be reached only
# through Ray, not on ports of its own.
_NOT_UNDER_RAY: Final = ("nnodes", "dist_init_addr", "base_gpu_id", "grpc_mode", "grpc_port", "disaggregation_mode")


def resources(args: ModelArgs) -> dict[str, int]:
    """Returns the Ray actor options that reserve one worker's CPUs, GPUs and memory.

    The flags must state the device and, on a CPU, the threads. They are not detected, because this code runs on the
    caller's machine, which may differ from the cluster's.
    """
    values = public_args(args)
    for name in _NOT_UNDER_RAY:
        if values[name] != flags()[name].default:
            raise LaunchError(f"{format_flag(name)} does not work under Ray. Leave it out.")
    memory = {"memory": args.host_memory} if args.host_memory else {}
    if args.device == "cuda":
        gpus = args.tp_size * args.dp_size
        # Each GPU needs a core to drive it, and the front end needs one more.
        return {"num_gpus": gpus, "num_cpus": gpus + 1, **memory}
    if args.device == "cpu" and args.threads:
        return {"num_cpus": args.threads, **memory}
    raise LaunchError('Ray must know what a worker needs: give device="cuda", or device="cpu" with threads.')
