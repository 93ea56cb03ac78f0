"""Tokenizers that are rebuilt from GGUF files, against llama.cpp's test vectors, llama-server and the originals."""

import json
import unicodedata

import gguf
import pytest
import tokenizers
from huggingface_hub import snapshot_download

from headrace.formats.gguf.header import read_header
from headrace.formats.gguf.pre_tokenizers import PRE_TOKENIZERS
from headrace.text.tokenizer import load_tokenizer
from tests.llama_cpp.programs import convert, program, run, source

pytestmark = pytest.mark.llama_cpp

# These are all the vocabularies with vectors, apart from Command R's, Falcon's and MPT's, which are other families.
VOCABULARIES = "bert-bge", "deepseek-coder", "deepseek-llm", "gemma-4", "gpt-2", "llama-bpe", "llama-spm", "phi-3"
VOCABULARIES += "qwen2", "qwen35", "refact", "starcoder"
# The converter needs each checkpoint to name a class without a masked-LM head.
ENCODERS = {
    "sentence-transformers/all-MiniLM-L6-v2": "BertModel",
    "FacebookAI/roberta-base": "RobertaModel",
    "FacebookAI/xlm-roberta-base": "XLMRobertaModel",
}
_ROBERTA_TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}  # embedders name them, but the base models do not


def vocabulary(name):
    return source() / "models" / f"ggml-vocab-{name}.gguf"


def vector_texts(name):
    texts, separator = vocabulary(name).with_suffix(".gguf.inp").read_bytes().decode(), "\n__ggml_vocab_test__\n"
    return texts.removesuffix(separator).split(separator)


@pytest.mark.parametrize("name", VOCABULARIES)
def test_the_vectors_pass(name):
    tokenizer, texts = load_tokenizer(str(vocabulary(name))), vector_texts(name)
    lines = vocabulary(name).with_suffix(".gguf.out").read_text().splitlines()
    assert len(texts) > 40
    for text, line in zip(texts, lines, strict=True):
        ids = tokenizer.encode(text, add_special_tokens=False)
        assert ids == list(map(int, line.split())), text
        assert name == "bert-bge" or tokenizer.decode(ids) == text


@pytest.mark.parametrize(
    "pre", {pre_tokenizer: name for name, pre_tokenizer in reversed(PRE_TOKENIZERS.items())}.values()
)
def test_each_pre_tokenizer_splits_as_in_llama_cpp(tmp_path, pre):
    """Most have no vectors. So each gets a vocabulary with every pair of bytes, in which a wrong split changes ids."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    text = (
        "".join(vector_texts("qwen35"))
        + " camelCase HTTPServer's I'M\r\n/a/b/\n/ (x)_y 漢字かなカナabc हिन्दी ქართული  "
    )
    # llama.cpp leaves out NFC normalization, and counts combining marks as letters in fewer patterns than it should.
    text = "".join(char for char in text if not unicodedata.category(char).startswith("M"))
    used = sorted(set(tokenizers.pre_tokenizers.ByteLevel(False, use_regex=False).pre_tokenize_str(text)[0][0]))
    merges = [f"{left} {right}" for left in used for right in used]
    writer = gguf.GGUFWriter(path := tmp_path / "vocabulary.gguf", "llama")
    for key, value in read_header(vocabulary("llama-bpe")).under("llama.").items():
        writer.add_key_value(f"llama.{key}", value, gguf.GGUFValueType.FLOAT32 if isinstance(value, float) else 4)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre)
    writer.add_token_list(alphabet + [merge.replace(" ", "") for merge in merges])
    writer.add_token_merges(merges)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    (tmp_path / "text").write_bytes(text.encode())
    printed = run(program("llama-tokenize"), "-m", path, "-f", tmp_path / "text", "--ids", "--no-bos", "--no-escape")
    assert str(load_tokenizer(str(path)).encode(text, add_special_tokens=False)) == printed.stdout.strip()


@pytest.fixture(scope="module")
def encoder_vocabularies(tmp_path_factory):
    folder, files = tmp_path_factory.mktemp("vocabularies"), ["*config.json", "tokenizer.json", "*.txt", "*.model"]
    originals = {name: folder / architecture for name, architecture in ENCODERS.items()}
    for name, copy in originals.items():
        snapshot_download(name, allow_patterns=files, local_dir=copy)
        config = json.loads((copy / "config.json").read_text()) | {"architectures": [ENCODERS[name]]}
        (copy / "config.json").write_text(json.dumps(config))
        if "roberta" in name:
            (copy / "tokenizer_config.json").write_text(json.dumps(_ROBERTA_TOKENS))
    print(convert({copy.with_suffix(".gguf"): (copy, "--vocab-only") for copy in originals.values()}))
    return {name: (copy.with_suffix(".gguf"), str(copy)) for name, copy in originals.items()}


@pytest.mark.parametrize("name", ENCODERS)
def test_an_encoder_gets_the_original_ids_for_texts_and_pairs(encoder_vocabularies, name):
    path, folder = encoder_vocabularies[name]
    ours, original = load_tokenizer(str(path)), load_tokenizer(folder)
    for text in [*vector_texts("qwen35"), "Ｆｕｌｌ　width ﬁ ½ Crème BRÛLÉE"]:  # noqa: RUF001
        assert ours.encode(text) == original.encode(text), text
    assert ours.encode_parts(["Which river?", "The Mill Race."]) == original.encode_parts(
        ["Which river?", "The Mill Race."]
    )
