"""What the files under deploy/ say."""

import json
import re
import subprocess
from pathlib import Path

import yaml

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"
SELECTOR = re.compile(r"(sglang:\w+)(?:\{([^}]*)\})?")


def read(name):
    return yaml.safe_load((DEPLOY / name).read_text())


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def dashboard():
    return json.loads((DEPLOY / "grafana/headrace.json").read_text())


def panel_queries():
    return [target["expr"] for panel in dashboard()["panels"] for target in panel.get("targets", ())]


def alerts():
    return {rule["alert"]: rule["expr"] for rule in read("prometheus/alerts.yml")["groups"][0]["rules"]}


def autoscaler_queries(pods):
    """By metric, as prometheus-adapter fills them in for these pods."""
    queries = {}
    for rule in read("kubernetes/prometheus-adapter.yaml")["rules"]["custom"]:
        fields = {
            "Series": SELECTOR.match(rule["seriesQuery"])[1],
            "LabelMatchers": f'namespace="default",pod=~"{"|".join(pods)}"',
            "GroupBy": "pod",
        }
        queries[rule["name"]["as"]] = re.sub(r"<<\.(\w+)>>", r"{\1}", _escaped(rule["metricsQuery"])).format(**fields)
    return queries


def _escaped(text):
    return text.replace("{", "{{").replace("}", "}}")


def docker_stages():
    """Each stage's own instructions, as pairs of a keyword and its text."""
    stages = {}
    for line in (ROOT / "Dockerfile").read_text().replace("\\\n", "").splitlines():
        keyword, _, text = line.partition(" ")
        if keyword == "FROM":
            stage = stages[text.split()[-1]] = []
        elif keyword.isupper():
            stage.append((keyword, text))
    return stages


def entrypoint():
    return json.loads(dict(docker_stages()["server"])["ENTRYPOINT"])
