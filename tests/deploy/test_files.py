"""The deployment files against the real server and its flags. No outside program is needed."""

import re

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from headrace.api import server as exits
from headrace.cli.arguments import read_options
from headrace.config.flags import parse_launch_args
from tests.deploy.files import ROOT, SELECTOR, alerts, autoscaler_queries, entrypoint, panel_queries, read
from tests.support.server import Server

POD = read("kubernetes/cpu/deployment.yaml")["spec"]["template"]["spec"]
(CONTAINER,) = POD["containers"]
ADDED_BY_PROMETHEUS = {"job", "instance", "namespace", "pod"}


@pytest.fixture(scope="module")
def flags_of(tmp_path_factory):
    """A container's flags, with the Secret where it would be mounted."""
    (volume,) = (volume for volume in POD["volumes"] if "secret" in volume)
    (mount,) = (mount for mount in CONTAINER["volumeMounts"] if mount["name"] == volume["name"])
    folder = tmp_path_factory.mktemp("secret")
    (folder / volume["secret"]["items"][0]["path"]).write_text("api-key: client\nadmin-api-key: admin\n")
    return lambda container: [
        *entrypoint()[2:],
        *(w.replace(mount["mountPath"], str(folder)) for w in container["args"]),
    ]


@pytest.fixture(scope="module")
def server(tiny_model, flags_of):
    here = ["--model-path", tiny_model, "--host", "127.0.0.1", "--max-total-tokens", 4096]
    with Server(tiny_model, *flags_of(CONTAINER), *here, "--enable-priority-scheduling", key="client") as server:
        server.generate(text="One", sampling_params={"max_new_tokens": 4, "ignore_eos": True})
        yield server


@pytest.fixture(scope="module")
def families(server):
    return list(text_string_to_metric_families(server.http.get("/metrics").text))


def test_the_pod_needs_its_keys_but_its_probes_do_not(server):
    with httpx.Client(base_url=server.url, trust_env=False) as kubelet:
        for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
            assert kubelet.get(CONTAINER[probe]["httpGet"]["path"]).status_code == 200
        assert kubelet.post("/generate", json={"text": "One"}).status_code == 401
    assert server.post("/pause_generation", {}).status_code == 401


def test_a_paused_pod_leaves_the_service_but_is_not_restarted(server):
    admin = {"authorization": "Bearer admin"}
    server.http.post("/pause_generation", json={}, headers=admin).raise_for_status()
    statuses = [
        server.http.get(CONTAINER[p]["httpGet"]["path"]).status_code for p in ("readinessProbe", "livenessProbe")
    ]
    server.http.post("/continue_generation", json={}, headers=admin).raise_for_status()
    assert statuses == [503, 200]


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_the_grace_period_outlasts_the_longest_drain(flags_of, device):
    (container,) = read(f"kubernetes/{device}/deployment.yaml")["spec"]["template"]["spec"]["containers"]
    args = parse_launch_args(read_options(flags_of(container)))
    assert (args.server.host, args.server.port, args.server.api_key) == (
        "0.0.0.0",
        CONTAINER["ports"][0]["containerPort"],
        "client",
    )
    drain = args.waiting_timeout + args.running_timeout + exits._DRAINED_SECONDS + exits._LAST_STEP_SECONDS
    assert CONTAINER["lifecycle"]["preStop"]["sleep"]["seconds"] + drain < POD["terminationGracePeriodSeconds"]


def test_the_autoscaler_asks_for_what_the_adapter_offers():
    wanted = [metric["pods"]["metric"]["name"] for metric in read("kubernetes/cpu/autoscaler.yaml")["spec"]["metrics"]]
    assert wanted == list(autoscaler_queries(["pod"]))


def test_queries_name_only_metrics_and_labels_that_exist(families):
    samples = [sample for family in families for sample in family.samples]
    empty = {f"{family.name}_bucket" for family in families if family.type == "histogram" and not family.samples}
    for query in [*panel_queries(), *alerts().values(), *autoscaler_queries(["pod"]).values()]:
        for name, matchers in SELECTOR.findall(query):
            series = [sample.labels for sample in samples if sample.name == name]
            assert series or name in empty, query
            for label, operator, value in re.findall(r'(\w+)([=!~]+)"(.*?)"', matchers):
                if label not in ADDED_BY_PROMETHEUS:
                    assert any(label in own and (operator != "=" or own[label] == value) for own in series), query


def test_the_manual_names_every_metric(families):
    page = (ROOT / "docs/monitoring.md").read_text()
    names = [family.name.removeprefix("sglang:") + "_total" * (family.type == "counter") for family in families]
    assert [name for name in names if not re.search(rf"`{name}[`{{]", page)] == []


def test_every_alert_is_seen_to_fire_and_to_stay_quiet():
    checks = [check for case in read("prometheus/alerts_test.yml")["tests"] for check in case["alert_rule_test"]]
    seen = {(check["alertname"], bool(check["exp_alerts"])) for check in checks}
    assert seen == {(name, fires) for name in alerts() for fires in (False, True)}
