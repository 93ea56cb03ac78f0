"""The tiny checkpoints of `IMAGE_FAMILIES`, as llama.cpp's converter writes them: a model and its mmproj file.

`python -m tests.multimodal.mmproj.samples LLAMA_CPP [FAMILY ...]` writes them again, given a folder with llama.cpp's
source. It needs `pip install sentencepiece`. The files are in bfloat16 like the checkpoints, so they hold the same
weights.
"""

import runpy
import sys
import tempfile
from importlib import import_module
from pathlib import Path
from unittest import mock

from tests.support.image_families import IMAGE_FAMILIES, write_family

FOLDER = Path(__file__).parent / "written"
# A model with experts has the same mmproj file as a dense one.
FAMILIES = [family for family in IMAGE_FAMILIES if not family.endswith("_moe")]


def convert(llama_cpp, checkpoint, output, *options):
    script = str(llama_cpp / "convert_hf_to_gguf.py")
    with mock.patch.object(sys, "path", [str(llama_cpp), str(llama_cpp / "gguf-py"), *sys.path]):
        text_model, gemma4 = import_module("conversion.base").TextModel, import_module("conversion.gemma").Gemma4Model
        with (
            # The converter knows a pre-tokenizer only by the hash of a published vocabulary, and for Gemma 4 it expects
            # another kind of tokenizer.
            mock.patch.object(text_model, "get_vocab_base_pre", lambda *_: "gpt-2"),
            mock.patch.object(gemma4, "set_vocab", text_model.set_vocab),
            mock.patch.object(sys, "argv", [script, str(checkpoint), "--outfile", str(output), *options]),
        ):
            runpy.run_path(script, run_name="__main__")


def write_sample(llama_cpp, family, folder):
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        checkpoint = write_family(Path(scratch) / family, family)
        no_mtp = ["--no-mtp"] if family.startswith("qwen3_5") else []
        convert(llama_cpp, checkpoint, folder / "model-BF16.gguf", "--outtype", "bf16", *no_mtp)
        convert(llama_cpp, checkpoint, folder / "mmproj-BF16.gguf", "--outtype", "bf16", "--mmproj")


if __name__ == "__main__":
    for name in sys.argv[2:] or FAMILIES:
        write_sample(Path(sys.argv[1]), name, FOLDER / name)
