"""Finds a model's config, weights and tokenizer, whatever their format."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, Final, get_args

from msgspec import Struct, ValidationError, convert
from msgspec.structs import replace

from headrace.config.compatibility import check_compatibility
from headrace.config.model_args import ModelArgs
from headrace.core.errors import LaunchError
from headrace.core.info import BlockSize
from headrace.formats.gguf.header import read_header
from headrace.formats.gguf.tokenizer import GgufTokenizer
from headrace.models.architecture import Architecture
from headrace.models.config import ConfigFiles, ModelConfig, make_config, read_config
from headrace.models.loading.dummy import DummyTensors
from headrace.models.loading.gguf.files import find_gguf, is_mmproj, uncached_hub_model
from headrace.models.loading.gguf.registry import generation_fields, open_family
from headrace.models.loading.gguf.tensors import GgufTensors
from headrace.models.loading.mapped_tensors import map_checkpoint
from headrace.models.loading.mmproj.pairing import find_mmproj
from headrace.models.loading.pytorch_bin import (
    bin_files,
    check_bin_on_hub,
    holds_only_bin,
    is_bin_snapshot,
    open_bin,
    uses_bin,
)
from headrace.models.loading.traits import traits_of
from headrace.models.quantization.methods import check_quantization_flag, read_quantization_config
from headrace.models.quantization.sidecar import GPTQ_FILE, find_gptq_or_awq, gptq_weight_file, read_sidecar
from headrace.models.source import ModelSource, list_files, locate, must_download, tokenizer_folder
from headrace.models.vision.encoder import PREPROCESSOR_FILES
from headrace.models.weights.tensors import Safetensors, Tensors, weight_files

_WEIGHT_SUFFIXES: Final = (".safetensors", ".bin", ".pth", ".pt")


class Checkpoint(Struct, frozen=True):
    """A model whose config has been read, but whose weights have not."""

    format: str  # "pt" for .bin files, or else a value of --load-format other than auto
    config: ModelConfig
    # Calling this may download the weights, so validate everything else first.
    open_tensors: Callable[[], Tensors]


def open_checkpoint(args: ModelArgs) -> Checkpoint:
    """Reads the config, but no weights. Raises `LaunchError` if the flags exclude this kind of model."""
    gguf = _find_gguf(args)
    checkpoint = _open_gguf(gguf, args) if gguf else _open_folder(args)
    check_compatibility(args, traits_of(checkpoint.config), checkpoint.config.name)
    check_quantization_flag(args, checkpoint.config.architecture.quantization_config)
    if args.load_format == "dummy":
        return Checkpoint("dummy", checkpoint.config, partial(DummyTensors, checkpoint.config.architecture, args.dtype))
    return checkpoint


def needs_download(args: ModelArgs) -> bool:
    """Returns whether loading the model would download weights. This itself makes no network call."""
    if uncached_hub_model(args.model_path, args.revision):
        return True
    return args.load_format != "dummy" and must_download(
        args.model_path,
        args.revision,
        lambda snapshot: bin_files(snapshot) if is_bin_snapshot(snapshot) else _weight_files(snapshot),
    )


def has_weights(args: ModelArgs) -> bool:
    """Returns whether any of the model's weights are on disk, and none are left to download."""
    if needs_download(args):
        return False
    if args.load_format == "dummy" or _find_gguf(args):
        return True
    folder = locate(args.model_path, args.revision, _loadable_files).folder
    return any(path.suffix in _WEIGHT_SUFFIXES for path in folder.iterdir())


def check_hub_weights(args: ModelArgs, checkpoint: Checkpoint) -> None:
    """Refuses a repository that has a config, but whose weights are only GGUF files or are in an unsupported format."""
    source = _locate_config(args)
    if checkpoint.format == "pt":
        check_bin_on_hub(source)
        return
    try:
        files = sorted(list_files(source.name, source.folder.name))
    except LaunchError:
        return  # a download may work without a listing
    if any(file.endswith(".safetensors") for file in files):
        return
    if models := [file for file in files if file.endswith(".gguf") and not is_mmproj(Path(file))]:
        example = next((file for file in models if "q4_k_m" in file.lower()), models[0])
        raise LaunchError(f"{source.name} holds GGUF files; name one, such as {source.name}/{example}")
    raise LaunchError(f"{source.name} has no weights as safetensors, pytorch_model.bin or GGUF")


def expected_sidecar(args: ModelArgs) -> dict[str, Any]:
    """Returns the GPTQ or AWQ settings that lie beside a config, for estimates made without the tensors.

    This refuses nothing, because a dequantized checkpoint may have kept a file that no longer applies.
    """
    with suppress(LaunchError):
        settings = find_gptq_or_awq(_locate_config(args))
        read_quantization_config(settings)
        return settings
    return {}


def find_tokenizer(args: ModelArgs) -> Path:
    """Returns the folder or GGUF file that holds the tokenizer, downloading it if needed."""
    if not args.tokenizer_path:
        return _find_gguf(args) or tokenizer_folder(args.model_path, args.revision)
    name, revision = args.tokenizer_path, args.revision if args.tokenizer_path == args.model_path else None
    return find_gguf(name, revision, preferred="tokenizer.json") or tokenizer_folder(name, revision)


def _locate_config(args: ModelArgs) -> ModelSource:
    return locate(args.model_path, args.revision, lambda _: ["config.json"])


def _find_gguf(args: ModelArgs) -> Path | None:
    if args.load_format == "safetensors":
        return None
    required = args.load_format == "gguf"
    path = find_gguf(args.model_path, args.revision, preferred=None if required else "*.safetensors")
    if required and path is None:
        raise LaunchError(
            f"--load-format gguf: {args.model_path!r} is not a GGUF file, a folder with one, "
            "or one on the hub named as OWNER/REPOSITORY/FILE.gguf"
        )
    return path


def _open_gguf(path: Path, args: ModelArgs) -> Checkpoint:
    header = read_header(path)
    family = open_family(header)
    mmproj = find_mmproj(args, header, family.config)
    files = ConfigFiles(mmproj.config if mmproj else family.config, path, generation_fields(header), path)
    # The GGUF file's path is given as the model's folder. No optional config file can exist under that path, so the
    # files that lie beside the GGUF file are never read.
    source = ModelSource(args.model_path, path)
    config = make_config(source, files, args.json_model_override_args, args.is_embedding, args.context_length)
    if not (args.tokenizer_path or args.skip_tokenizer_init):
        GgufTokenizer(header)  # rejects an unsupported tokenizer before the weights are read
    tensors = family.tensors
    if mmproj:
        config, tensors = replace(config, image_processor=mmproj.image_processor), tensors | mmproj.tensors
    return Checkpoint("gguf", config, partial(GgufTensors, path, tensors, config.architecture))


def _open_folder(args: ModelArgs) -> Checkpoint:
    dummy = args.load_format == "dummy"
    source = locate(
        args.model_path, args.revision, lambda folder: ["config.json", *([] if dummy else _loadable_files(folder))]
    )
    config = read_config(source, _overrides(args), args.is_embedding, args.context_length)
    # Random weights need only a config, so they get a vision encoder only if the image settings are there too.
    if args.language_model_only or (dummy and not any((source.folder / file).is_file() for file in PREPROCESSOR_FILES)):
        config = replace(config, architecture=replace(config.architecture, language_model_only=True))
    is_bin = not dummy and uses_bin(source)
    if is_bin and args.load_format == "safetensors":
        raise LaunchError(f"--load-format safetensors: {source.name} has only .bin weights")
    open_tensors = partial(_open_tensors, source, config.architecture, is_bin)
    return Checkpoint("pt" if is_bin else "safetensors", config, open_tensors)


def _overrides(args: ModelArgs) -> dict[str, Any]:
    """Returns the config overrides. As in SGLang, --dllm-algorithm-config may set a diffusion model's block size."""
    if (size := args.dllm_algorithm_config.get("block_size")) is None:
        return args.json_model_override_args
    with suppress(ValidationError):
        if (size := convert(size, int, strict=False)) in get_args(BlockSize):
            return args.json_model_override_args | {"block_size": size}
    raise LaunchError(f"--dllm-algorithm-config: block_size must be a power of two from 2 to 256, not {size!r}")


def _open_tensors(source: ModelSource, architecture: Architecture, is_bin: bool) -> Tensors:
    files = open_bin(source) if is_bin else Safetensors(source.folder, _fetch_weights(source))
    # The tensors decide whether the model is quantized, because a dequantized checkpoint may have kept its quantization
    # settings file.
    if not architecture.quantization_config:
        architecture = replace(architecture, quantization_config=read_sidecar(source, files))
    return map_checkpoint(files, architecture)


def _fetch_weights(source: ModelSource) -> list[str]:
    folder = source.folder
    source.fetch(files := _weight_files(folder))
    if all((folder / file).is_file() for file in files):
        return files
    source.fetch_optional(rare=[GPTQ_FILE])
    if gptq_file := gptq_weight_file(folder):
        source.fetch([gptq_file])
    return _weight_files(folder)


def _loadable_files(snapshot: Path) -> list[str]:
    """Returns the weight files with which a cached model can start if the hub is unreachable."""
    return bin_files(snapshot) if holds_only_bin(snapshot) else _weight_files(snapshot)


def _weight_files(folder: Path) -> list[str]:
    """Returns the usual safetensors file names, or AutoGPTQ's if only that file exists."""
    usual = weight_files(folder)
    gptq_file = None if any((folder / file).is_file() for file in usual) else gptq_weight_file(folder)
    return [gptq_file] if gptq_file and (folder / gptq_file).is_file() else usual
