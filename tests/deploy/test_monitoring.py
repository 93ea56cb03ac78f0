"""Every query, asked of a real Prometheus that scrapes an overloaded server and a prefill and decode pair."""

import math
import re
import shutil
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from itertools import count

import httpx
import pytest
import yaml

from tests.deploy.files import DEPLOY, alerts, autoscaler_queries, dashboard, panel_queries, read
from tests.support.gateway import free_ports, offline_environment
from tests.support.server import TIMEOUT, Server, wait_until

pytestmark = pytest.mark.deploy

SLOTS, CLIENTS = 2, 12
PROMPT = "The race carries water from the weir to the wheel. " * 8


@contextmanager
def program(command, port, probe):
    with (
        subprocess.Popen(list(map(str, command)), env=offline_environment()) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=TIMEOUT, trust_env=False) as http,
    ):

        def is_up():
            assert process.poll() is None
            with suppress(httpx.TransportError):
                return http.get(probe).is_success

        try:
            wait_until(is_up)
            yield http
        finally:
            process.kill()


@pytest.fixture(scope="module")
def servers(tiny_model):
    (bootstrap_port,) = free_ports(1)
    roles = {
        "whole": ["--max-running-requests", SLOTS, "--max-queued-requests", 8, "--enable-priority-scheduling"],
        "prefill": ["--disaggregation-mode", "prefill", "--disaggregation-bootstrap-port", bootstrap_port],
        "decode": ["--disaggregation-mode", "decode"],
    }
    common = ["--served-model-name", "org/tiny-1.5", "--threads", 1, "--max-total-tokens", 4096]
    done, rooms = threading.Event(), count(1)

    def overload():
        sampling = {"max_new_tokens": 200, "ignore_eos": True}
        while not done.wait(0.2):
            servers["whole"].post("/generate", {"text": PROMPT, "sampling_params": sampling})

    def hand_over():
        while not done.wait(0.5):
            body = {"text": PROMPT, "sampling_params": {"max_new_tokens": 8}, "bootstrap_room": next(rooms)}
            body |= {"bootstrap_host": "127.0.0.1", "bootstrap_port": bootstrap_port}
            prefill = pool.submit(servers["prefill"].generate, **body)
            servers["decode"].generate(**body)
            prefill.result()

    with ExitStack() as stack:
        servers = {name: stack.enter_context(Server(tiny_model, *common, *own)) for name, own in roles.items()}
        pool = stack.enter_context(ThreadPoolExecutor(CLIENTS + 2))
        clients = [pool.submit(work) for work in [hand_over, *[overload] * CLIENTS]]
        yield servers
        done.set()
        for client in clients:
            client.result()


@pytest.fixture(scope="module")
def prometheus(servers, tmp_path_factory):
    folder, (port,) = tmp_path_factory.mktemp("prometheus"), free_ports(1)
    config = read("prometheus/prometheus.yml") | {"global": {"scrape_interval": "1s", "evaluation_interval": "1s"}}
    config["scrape_configs"][0]["static_configs"] = [
        {"targets": [server.url.removeprefix("http://")], "labels": {"namespace": "default", "pod": n, "instance": n}}
        for n, server in servers.items()
    ]
    (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
    shutil.copy(DEPLOY / "prometheus/alerts.yml", folder)
    flags = [f"--config.file={folder}/prometheus.yml", f"--storage.tsdb.path={folder}/data", "--log.level=warn"]
    with program(["prometheus", *flags, f"--web.listen-address=127.0.0.1:{port}"], port, "/-/ready") as http:
        wait_until(lambda: len(ask(http, "sum_over_time(up[1m]) >= 12")) == len(servers))
        yield http


def ask(prometheus, query):
    """The finite values, by their labels."""
    reply = prometheus.get("/api/v1/query", params={"query": query}).json()
    assert reply["status"] == "success" and "warnings" not in reply, (query, reply)
    values = {tuple(series["metric"].values()): float(series["value"][1]) for series in reply["data"]["result"]}
    return {labels: value for labels, value in values.items() if math.isfinite(value)}


def for_all_servers(query):
    return query.replace("$instance", "(whole|prefill|decode)")


def test_every_panel_has_data(prometheus):
    queries = [for_all_servers(query).replace("$__rate_interval", "1m") for query in panel_queries()]
    assert [query for query in queries if not ask(prometheus, query)] == []


def test_a_gauge_is_not_counted_again_for_each_priority(prometheus):
    (running,) = (query for query in panel_queries() if "num_running_reqs" in query)
    assert ask(prometheus, f"max_over_time({running.replace('$instance', 'whole')}[1m:1s])") == {(): SLOTS}


def test_every_alert_has_data_on_both_sides_of_its_threshold(prometheus):
    """`bool` keeps the series that a comparison would drop."""
    queries = [re.sub(r"(==|>) (?=\d)", r"\1 bool ", query) for query in alerts().values()]
    assert [query for query in queries if not ask(prometheus, query)] == []


def test_only_the_overloaded_server_raises_alerts(prometheus):
    raised = prometheus.get("/api/v1/alerts").json()["data"]["alerts"]
    found = {(alert["labels"]["alertname"], alert["labels"].get("instance", "whole")) for alert in raised}
    assert ("HeadraceErrors", "whole") in found
    assert {instance for _, instance in found} == {"whole"}
    wait_until(lambda: ask(prometheus, 'ALERTS{alertname="HeadraceQueueLong", instance="whole"}'))


def test_the_autoscaler_sees_which_pod_is_overloaded(prometheus):
    for rule in read("kubernetes/prometheus-adapter.yaml")["rules"]["custom"]:
        assert len(ask(prometheus, rule["seriesQuery"])) == 3
    queries = autoscaler_queries(["whole", "decode"])
    for metric in read("kubernetes/cpu/autoscaler.yaml")["spec"]["metrics"]:
        target = int(metric["pods"]["target"]["averageValue"].removesuffix("m")) / 1000
        values = ask(prometheus, queries[metric["pods"]["metric"]["name"]])
        assert values["decode",] < target < values["whole",]


def test_the_dashboard_offers_each_model_and_server(prometheus):
    offered = {}
    for variable in dashboard()["templating"]["list"][1:]:
        selector, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
        offered[variable["name"]] = set(ask(prometheus, f"count by ({label}) ({selector.replace('$model', '.+')})"))
    assert offered == {"model": {("org/tiny-1.5",)}, "instance": {("whole",), ("prefill",), ("decode",)}}
