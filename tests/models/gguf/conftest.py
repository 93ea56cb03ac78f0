import functools
import itertools

import gguf
import numpy as np
import pytest

from tests.models.gguf.samples import sample


@functools.cache
def _contents(name):
    reader = gguf.GGUFReader(sample(name) if isinstance(name, str) else name)
    fields = {key: field.contents() for key, field in reader.fields.items() if not key.startswith("GGUF.")}
    return fields, {tensor.name: (np.array(tensor.data), tensor.tensor_type) for tensor in reader.tensors}


@pytest.fixture
def edited(tmp_path):
    """Returns a function that rewrites a sample, or any file, with changed fields and tensors. None removes one."""
    serial = itertools.count()

    def write(fields=None, tensors=None, name="qwen3"):
        own_fields, own_tensors = _contents(name)
        fields, path = own_fields | (fields or {}), tmp_path / f"edited-{next(serial)}.gguf"
        writer = gguf.GGUFWriter(path, fields.pop("general.architecture"))
        writer.data_alignment = fields.get("general.alignment", writer.data_alignment)
        for key, value in fields.items():
            if value is not None:
                writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
        for key, tensor in (own_tensors | (tensors or {})).items():
            if tensor is not None:
                data, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
                writer.add_tensor(key, data, raw_dtype=kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return path

    return write
