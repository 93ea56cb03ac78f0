import pytest
from transformers import AutoTokenizer

from tests.support.ocr import write_tiny_ocr
from tests.support.vision import smolvlm_folder, write_tiny_qwen, write_tiny_smolvlm


@pytest.fixture(scope="session")
def tiny_smolvlm(tmp_path_factory):
    return write_tiny_smolvlm(tmp_path_factory.mktemp("smolvlm"))


@pytest.fixture(scope="session")
def tiny_qwen(tmp_path_factory):
    return write_tiny_qwen(tmp_path_factory.mktemp("qwen-vl"))


@pytest.fixture(scope="session")
def tokenizer():
    return AutoTokenizer.from_pretrained(smolvlm_folder())


@pytest.fixture(scope="session")
def tiny_ocr(tmp_path_factory):
    return write_tiny_ocr(tmp_path_factory.mktemp("unlimited-ocr"))
