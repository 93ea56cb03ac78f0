"""NVIDIA's load generator finishes with no failed request."""

import json
import subprocess

import pytest

pytestmark = pytest.mark.clients

REQUESTS = 24


@pytest.mark.parametrize("options", [["--endpoint-type", "chat", "--streaming"], ["--endpoint-type", "completions"]])
def test_no_request_fails(smol, smollm, program, offline_env, tmp_path, options):
    command = [program("aiperf"), "profile", "--url", smol.url, "--model", "smol", "--tokenizer", smollm, *options]
    command += ["--request-count", str(REQUESTS), "--concurrency", "8", "--isl", "48", "--osl", "16"]
    command += ["--extra-inputs", "ignore_eos:true", "--use-server-token-count", "--artifact-dir", tmp_path]
    # In offline mode aiperf takes a folder for a hub id. Given a folder, it asks no hub anyway.
    env = offline_env | {"HF_HUB_OFFLINE": ""}
    # Left on, GPU telemetry would probe ports that belong to no server of this test.
    subprocess.run([*command, "--no-gpu-telemetry", "--ui", "none"], env=env, cwd=tmp_path, check=True)
    report = json.loads((tmp_path / "profile_export_aiperf.json").read_text())
    assert report["error_summary"] == []
    assert report["request_count"]["avg"] == REQUESTS
    assert report["output_sequence_length"]["avg"] == 16
