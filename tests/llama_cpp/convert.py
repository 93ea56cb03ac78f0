"""Runs llama.cpp's convert_hf_to_gguf.py on many checkpoints, and imports PyTorch only once for all of them.

The arguments are the folder of llama.cpp's source, and a JSON list with the converter's arguments for each checkpoint.
"""

import json
import logging
import multiprocessing
import sys
from pathlib import Path


def _write_placeholder_vocabulary(model):
    """The converter accepts only tokenizers that it knows, and those are far too large for a tiny model."""
    words = [f"▁{index}" for index in range(3, model.hparams["vocab_size"])]
    writer = model.gguf_writer
    writer.add_tokenizer_model("llama")
    writer.add_token_list(["<unk>", "<s>", "</s>", *words])
    writer.add_token_types([2, 3, 3, *[1] * len(words)])
    if token_types := model.hparams.get("type_vocab_size"):
        writer.add_token_type_count(token_types)


def _convert(converter, arguments):
    if "--vocab-only" not in arguments:
        prepare_metadata = converter.ModelBase.prepare_metadata

        def with_placeholder(model, vocab_only):
            model.set_vocab = lambda: _write_placeholder_vocabulary(model)
            prepare_metadata(model, vocab_only)

        converter.ModelBase.prepare_metadata = with_placeholder
    sys.argv[1:] = arguments
    converter.main()


def main(source, jobs):
    sys.path[0] = str(Path(source))
    import convert_hf_to_gguf as converter

    # With this, the converter reads config.json as it is. A newer transformers renames fields that it looks for.
    sys.modules["conversion.base"].AutoConfig = None
    logging.basicConfig(level=logging.ERROR)
    for arguments in json.loads(jobs):
        # The converter keeps its options in class attributes, so each run gets a forked copy of this process.
        child = multiprocessing.get_context("fork").Process(target=_convert, args=(converter, arguments))
        child.start()
        child.join()


if __name__ == "__main__":
    main(*sys.argv[1:])
