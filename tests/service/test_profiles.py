import gzip
import json
from pathlib import Path

import pytest

import headrace
from headrace.core.errors import RequestError


def test_an_engine_profiles_its_steps_and_shuts_down_in_mid_profile(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setenv("SGLANG_TORCH_PROFILER_DIR", str(tmp_path))
    with headrace.Engine(model_path=tiny_model, max_total_tokens=256) as engine:
        with pytest.raises(TypeError, match="steps"):
            engine.start_profile(steps=1)
        path = Path(engine.start_profile())
        engine.generate(input_ids=[5, 6, 7], sampling_params={"max_new_tokens": 2, "ignore_eos": True})
        assert engine.stop_profile() == str(path) and path.parent == tmp_path
        steps = json.loads(gzip.decompress(path.read_bytes()))["traceEvents"]
        assert [(step["name"], step["args"]["tokens"]) for step in steps] == [("prefill", 3), ("decode", 1)]

        engine.start_profile(output_dir=tmp_path / "gone")
        (tmp_path / "gone").rmdir()
        with pytest.raises(RequestError, match="Cannot write"):
            engine.stop_profile()
        engine.start_profile()
