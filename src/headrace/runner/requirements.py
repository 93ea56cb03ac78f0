"""Works out what a model needs, and whether this machine has it, without downloading or reading its weights."""

import logging
import subprocess
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Final

from msgspec import Struct
from msgspec.structs import replace

from headrace.backends.backend import KvShape
from headrace.config.compatibility import check_compatibility
from headrace.config.model_args import ModelArgs
from headrace.core.errors import LaunchError
from headrace.core.multimodal import ImageInfo
from headrace.models.config import ModelConfig
from headrace.models.loading.checkpoint import (
    check_hub_weights,
    expected_sidecar,
    find_tokenizer,
    has_weights,
    needs_download,
    open_checkpoint,
)
from headrace.models.loading.estimate import plan_weights
from headrace.models.loading.mmproj.pairing import mmproj_revision
from headrace.models.loading.preview import without_weights
from headrace.models.loading.traits import traits_of
from headrace.models.source import DownloadError
from headrace.models.vision.encoder import reads_images
from headrace.models.weights.storage import Precision, precision_of
from headrace.runner.device import resolve_device
from headrace.runner.diffusion import check_diffusion_args
from headrace.runner.distributed.shard_layout import split_model
from headrace.runner.host import available_memory
from headrace.runner.limits import (
    CPU_DEFAULTS,
    MemoryEstimate,
    format_bytes,
    gpu_defaults,
    longest_context,
    max_draft_tokens,
    resolve_limits,
    unconstrained_limits,
    with_room_for_whole_inputs,
)
from headrace.runner.load import NO_FOOTPRINT, group_costs, kv_shape
from headrace.runner.pool_sizes import GroupCost
from headrace.runner.vision_encoder import encoder_working_bytes, image_info

logger = logging.getLogger(__name__)

# A size that comes from a config alone is an estimate. A launch is refused early only if it is over by more than this.
_ESTIMATE_MARGIN: Final = 1.1
# A GPU measures a step's working memory at launch. Before that, it is taken to be this share of the free memory.
_GPU_WORKING_SHARE: Final = 0.1
_QUERY_FREE_MIB: Final = ("nvidia-smi", "--query-gpu=memory.free", "--format=csv,noheader,nounits")


class Requirements(Struct, frozen=True):
    """What a supported model needs."""

    config: ModelConfig
    format: str  # as in `Checkpoint`
    images: ImageInfo | None
    tokenizer: Path | None  # the folder or GGUF file that should hold it, or None if it is not needed
    num_parameters: int
    weight_bytes: Callable[[Precision], int]
    encoder_bytes: int  # the vision encoder's working memory
    kv: KvShape
    costs: list[GroupCost]

    @property
    def model_context(self) -> int:
        return self.config.architecture.rope.context_length

    def context_that_fits(self, args: ModelArgs, memory: int) -> int:
        """Returns the longest request that a launch would allow in `memory` bytes, or 0 if it would fail."""
        on_cuda = resolve_device(args) == "cuda"
        working = int(memory * _GPU_WORKING_SHARE) if on_cuda else None
        fixed_bytes = self.weight_bytes(precision_of(args)) + self.encoder_bytes
        defaults = gpu_defaults(memory) if on_cuda else CPU_DEFAULTS
        estimate = MemoryEstimate(memory, fixed_bytes, self.costs, working)
        try:
            args = with_room_for_whole_inputs(args, self.config, self.images, on_cuda)
            limits = resolve_limits(args, longest_context(args, self.config), estimate, defaults)
        except LaunchError:
            return 0
        return limits.max_request_tokens


@contextmanager
def weightless_args(args: ModelArgs) -> Iterator[ModelArgs]:
    """Yields arguments with which the model's config and tokenizer can be read, and no weights are downloaded.

    They differ from `args` only for a GGUF file on the hub, which holds its config, tokenizer and weights together.
    """
    mmproj = "" if args.language_model_only else args.mmproj or ""
    shares_file = args.tokenizer_path == args.model_path
    tokenizer = "" if shares_file or args.skip_tokenizer_init else args.tokenizer_path or ""
    with (
        without_weights(args.model_path, args.revision) as model_path,
        without_weights(mmproj, mmproj_revision(args, mmproj)) as mmproj_path,
        without_weights(tokenizer, None) as tokenizer_path,
    ):
        tokenizer_path = model_path if shares_file else tokenizer_path
        yield replace(args, model_path=model_path, mmproj=mmproj_path or None, tokenizer_path=tokenizer_path or None)


def find_requirements(args: ModelArgs) -> Requirements:
    """Raises `LaunchError` if the model is not supported with these flags. `args` come from `weightless_args`."""
    checkpoint = open_checkpoint(args)
    config, architecture = checkpoint.config, checkpoint.config.architecture
    check_compatibility(args, traits_of(config), config.name, resolve_device(args) == "cuda")
    check_diffusion_args(args, config)
    if args.tp_size > 1:
        split_model(architecture, args.tp_size)
    if needs_download(args):
        check_hub_weights(args, checkpoint)
    if checkpoint.format in ("safetensors", "pt") and not architecture.quantization_config:
        architecture = replace(architecture, quantization_config=expected_sidecar(args))
    tensors = checkpoint.open_tensors() if has_weights(args) else None
    images = _image_info(args, config, is_complete=tensors is not None)
    kv = kv_shape(args, architecture)
    costs = group_costs(kv, NO_FOOTPRINT, None, max_draft_tokens(args))
    unconstrained_limits(args, architecture.rope.context_length, costs, CPU_DEFAULTS)  # checks the size flags
    real_tensors = None if checkpoint.format == "dummy" else tensors
    plan = plan_weights(architecture, images, real_tensors, overridden=bool(args.json_model_override_args))
    vision_model = plan.vision_model
    encoder_bytes = encoder_working_bytes(architecture, images, vision_model) if images and vision_model else 0
    # Only the tensors show which of them are quantized, and how. But their own estimate takes --quantization to apply
    # to every float tensor, so it is used only where it knows more than the plan does.
    is_quantized = checkpoint.format == "gguf" or bool(architecture.quantization_config)
    weight_bytes = tensors.nbytes if tensors and is_quantized else plan.nbytes
    tokenizer = None if args.skip_tokenizer_init else find_tokenizer(args)
    return Requirements(
        config, checkpoint.format, images, tokenizer, plan.num_parameters, weight_bytes, encoder_bytes, kv, costs
    )


def usable_memory(args: ModelArgs) -> int | None:
    """Returns the free bytes on all the devices that a launch would use, or None if a GPU's cannot be found."""
    if resolve_device(args) == "cpu":
        return (args.host_memory or available_memory()) * args.nnodes
    # Asking torch would start CUDA in this process. Every GPU is taken to be as free as the emptiest one.
    with suppress(OSError, subprocess.SubprocessError, ValueError):
        free_mib = subprocess.run(_QUERY_FREE_MIB, capture_output=True, check=True, timeout=10).stdout.split()
        return (max(map(int, free_mib)) << 20) * args.tp_size
    return None


def check_before_download(args: ModelArgs, check_text: Callable[[str], None]) -> None:
    """Refuses a model that would fail after its download. Does nothing if the weights are already on disk.

    `check_text` is given the tokenizer's path, and checks the tokenizer and the chat template.
    """
    if not needs_download(args):
        return
    with ExitStack() as stack:
        try:
            weightless = stack.enter_context(weightless_args(args))
        except (DownloadError, OSError) as error:
            # A mirror of the hub may serve only whole files, and the temporary folder may be read-only.
            logger.warning("The model is not checked before its download, since its header is out of reach: %s", error)
            return
        needs = find_requirements(weightless)
        if needs.tokenizer:
            check_text(str(needs.tokenizer))
    needed = needs.weight_bytes(precision_of(args))
    if (memory := usable_memory(args)) is not None and needed > memory * _ESTIMATE_MARGIN:
        raise LaunchError(
            f"the weights of {args.model_path} need about {format_bytes(needed)}, but {format_bytes(memory)} is "
            "available; `headrace inspect` shows their size at each precision"
        )


def _image_info(args: ModelArgs, config: ModelConfig, is_complete: bool) -> ImageInfo | None:
    """A folder with only a config lacks the image settings too, and is then judged as a text model."""
    if reads_images(config.architecture) and not (is_complete or needs_download(args)):
        with suppress(LaunchError):
            return image_info(args, config)
        return None
    return image_info(args, config)
