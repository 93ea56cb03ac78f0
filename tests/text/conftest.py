import json
import shutil
from pathlib import Path

import pytest
import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

from headrace.text.tokenizer import load_tokenizer


def write_sentencepiece(folder, *, older_form=False, **config):
    """A small tokenizer of Llama 2's and Mistral's kind: `▁` for spaces, byte fallback and a BOS."""
    words = ["▁red", "▁green", "▁blue", "▁the", "▁é", "▁▁"]
    merges = list(dict.fromkeys((word[:cut], word[cut]) for word in words for cut in range(1, len(word))))
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    pieces += [*"▁éabcdefghijklmnopqrstuvwxyz", *(left + right for left, right in merges)]
    vocab = {piece: index for index, piece in enumerate(pieces)}
    backend = tokenizers.Tokenizer(models.BPE(vocab, merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True))
    backend.add_special_tokens(["<unk>", "<s>", "</s>"])
    if older_form:
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    backend.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]
    )
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    folder.mkdir(exist_ok=True)
    backend.save(str(folder / "tokenizer.json"))
    defaults = {"tokenizer_class": "LlamaTokenizer", "bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(defaults | config))
    return folder


@pytest.fixture
def sentencepiece(tmp_path):
    return lambda **options: write_sentencepiece(tmp_path / "sentencepiece", **options)


@pytest.fixture
def smollm_copy(smollm, tmp_path):
    """SmolLM2's tokenizer files, with changes to `tokenizer_config.json`."""

    def copy(**changes):
        shutil.copy(Path(smollm) / "tokenizer.json", tmp_path)
        config = json.loads((Path(smollm) / "tokenizer_config.json").read_text())
        (tmp_path / "tokenizer_config.json").write_text(json.dumps(config | changes))
        return tmp_path

    return copy


@pytest.fixture(scope="session", params=["byte-level", "sentencepiece"])
def tokenizer_folder(request, smollm, tmp_path_factory):
    return smollm if request.param == "byte-level" else str(write_sentencepiece(tmp_path_factory.mktemp("spm")))


@pytest.fixture(scope="session")
def tokenizer(tokenizer_folder):
    return load_tokenizer(tokenizer_folder)
