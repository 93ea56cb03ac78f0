"""Each file, as the program that reads it sees it."""

import json
import shutil

import pytest
import yaml

from tests.deploy.files import DEPLOY, ROOT, dashboard, read, run

pytestmark = pytest.mark.deploy

OLDEST_KUBERNETES, NEWEST_KUBERNETES = "1.32", "1.37"


def built(device):
    return {
        part["kind"]: part for part in yaml.safe_load_all(run("kustomize", "build", DEPLOY / "kubernetes" / device))
    }


@pytest.mark.parametrize("name", ["prometheus.yml", "kubernetes.yml"])
def test_prometheus_takes_its_config_and_rules(name, tmp_path):
    config = read(f"prometheus/{name}")
    config["scrape_configs"][0].pop("kubernetes_sd_configs", None)  # Debian's build has no such discovery
    (tmp_path / name).write_text(yaml.safe_dump(config))
    shutil.copy(DEPLOY / "prometheus/alerts.yml", tmp_path)
    assert "rules found" in run("promtool", "check", "config", tmp_path / name)


def test_alerts_fire_and_stay_quiet_when_they_should():
    assert "SUCCESS" in run("promtool", "test", "rules", DEPLOY / "prometheus/alerts_test.yml")


def test_the_dockerfile_passes_its_linter():
    # DL3008 asks for exact versions of Debian's packages, which Debian withdraws at each security update.
    assert run("hadolint", "--ignore", "DL3008", ROOT / "Dockerfile") == ""


@pytest.mark.parametrize("version", [OLDEST_KUBERNETES, NEWEST_KUBERNETES])
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_manifests_fit_the_schemas_of_kubernetes(device, version):
    from kubernetes_validate import ValidationError, validate

    parts = built(device)
    assert set(parts) == {"Deployment", "Service", "HorizontalPodAutoscaler", "PodDisruptionBudget"}
    for part in parts.values():
        validate(part, version, strict=True)
    parts["Deployment"]["spec"]["template"]["spec"]["containers"][0]["readynessProbe"] = {}
    with pytest.raises(ValidationError):
        validate(parts["Deployment"], version, strict=True)


def test_the_cuda_overlay_takes_its_own_image_and_a_gpu():
    (container,) = built("cuda")["Deployment"]["spec"]["template"]["spec"]["containers"]
    assert container["image"] == "localhost/headrace:cuda"
    assert container["resources"]["limits"]["nvidia.com/gpu"] == "1"
    assert "readinessProbe" in container


def test_the_dashboard_has_only_fields_that_grafana_defines():
    """Grafana's own models drop what they do not know."""
    from grafana_foundation_sdk.cog.encoder import JSONEncoder
    from grafana_foundation_sdk.cog.plugins import register_default_plugins
    from grafana_foundation_sdk.models.dashboard import Dashboard

    def lost(ours, theirs, path):
        if isinstance(ours, dict):
            return [gone for key in ours for gone in lost(ours[key], (theirs or {}).get(key), f"{path}.{key}")]
        if isinstance(ours, list) and theirs:
            return [gone for pair in zip(ours, theirs, strict=True) for gone in lost(*pair, path)]
        return [] if ours == theirs else [path]

    register_default_plugins()
    assert lost(dashboard(), json.loads(JSONEncoder().encode(Dashboard.from_json(dashboard()))), "") == []
