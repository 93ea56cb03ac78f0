import base64
import pickle

import ml_dtypes
import numpy as np
import pytest
from safetensors import deserialize

from headrace import InvalidRequestError
from headrace.service.admin.named_tensors import pickle_or_pairs, write_safetensors

VALUES = np.arange(6, dtype=np.float32).reshape(2, 3)


def written(given, tmp_path):
    """Writes the tensors, and returns them as the safetensors library reads them."""
    with (tmp_path / "file").open("wb") as file:
        write_safetensors(pickle_or_pairs(given, False), file)
    tensors = deserialize((tmp_path / "file").read_bytes())
    return {name: (each["dtype"], each["shape"], bytes(each["data"])) for name, each in tensors}


def test_arrays_keep_their_type_shape_and_order(tmp_path):
    arrays = {
        "odd": VALUES[0].astype(ml_dtypes.bfloat16),
        "transposed": VALUES.T,
        "strided": VALUES[:, 0],
        "one": VALUES[0, 1],
    }
    expected = {
        name: ("BF16" if name == "odd" else "F32", list(array.shape), array.tobytes()) for name, array in arrays.items()
    }
    assert written(arrays, tmp_path) == written(iter(arrays.items()), tmp_path) == expected


def test_torch_tensors_may_be_tied_transposed_or_part_of_a_graph(tmp_path):
    import torch

    tied = torch.nn.Parameter(torch.tensor(VALUES, dtype=torch.bfloat16))
    tensors = [
        ("a", tied),
        ("b", tied),
        ("transposed", (tied.float() * 1).T),
        ("row", tied[1]),
        ("column", tied[:1, 1]),
    ]
    bf16 = VALUES.astype(ml_dtypes.bfloat16)
    arrays = {"a": bf16, "b": bf16, "transposed": VALUES.T, "row": bf16[1], "column": bf16[:1, 1]}
    assert written(tensors, tmp_path) == written(arrays, tmp_path)


def test_sglangs_serialized_forms_pass_as_pickles():
    for given in (b"\x80\4", [b"\x80\4"], "gAQ=", [base64.b64encode(b"\x80\4").decode()]):
        assert pickle_or_pairs(given, True) == b"\x80\4"
    bucket = {"flattened_tensor": [1], "metadata": []}
    assert pickle.loads(pickle_or_pairs(bucket, True)) == bucket


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        (None, "pairs"),
        ([VALUES], "pairs"),
        ([("a", VALUES), ("a", VALUES)], "one name"),
        ({"a": [1.0]}, "'a' must be a tensor"),
        ({"a": VALUES.astype(">f4")}, "'a' must be a tensor"),
        ([b"one", b"two"], "1 rank"),
    ],
)
def test_anything_else_is_refused(tmp_path, given, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        written(given, tmp_path)
