"""Runs a local Ray instance under the clients' Python, and executes one command for each line of input."""

import json
import sys
import threading
import time
from contextlib import suppress

import psutil
import ray
from ray import serve

from headrace.ray.data import generate
from headrace.ray.serve import build_app


def stay_on_loopback():
    """Runs first in each of Ray's workers. A Serve replica opens a port on every interface, and no option stops it."""
    from ray._common import tls_utils

    add_port = tls_utils.add_port_to_grpc_server
    tls_utils.add_port_to_grpc_server = lambda server, address: add_port(server, address.replace("[::]", "127.0.0.1"))


def deploy(port, options):
    serve.start(http_options={"host": "127.0.0.1", "port": port})
    serve.run(build_app(options), route_prefix="/llm")


def used_cpus():
    return ray.cluster_resources()["CPU"] - ray.available_resources().get("CPU", 0)


def undeploy():
    serve.delete("default", _blocking=False)


def engines():
    return [child for child in descendants() if "headrace.engine.worker" in child.cmdline()]


def kill_an_engine():
    engines()[0].kill()


def kill_the_busy_engine():
    """Waits for an engine to use more CPU time than loading takes, and kills it."""
    while True:
        with suppress(psutil.Error):
            for engine in engines():
                if engine.cpu_times().user > 3:
                    return engine.kill()
        time.sleep(0.2)


def listening_hosts():
    sockets = (each for child in descendants() for each in child.net_connections("tcp"))
    return sorted({each.laddr.ip.removeprefix("::ffff:") for each in sockets if each.status == psutil.CONN_LISTEN})


def descendants():
    return [child for child in psutil.Process().children(recursive=True) if child.status() != psutil.STATUS_ZOMBIE]


def batch(rows, flags, sampling_params):
    return generate(ray.data.from_items(rows), flags, sampling_params, batch_size=2).take_all()


def doomed_batch(*arguments):
    """The job's error, or its rows if it had none."""
    threading.Thread(target=kill_the_busy_engine, daemon=True).start()
    try:
        return batch(*arguments)
    except Exception as error:
        return str(error)


if __name__ == "__main__":
    answers, sys.stdout = sys.stdout, sys.stderr
    ray.init(
        address="local",
        num_cpus=4,
        num_gpus=0,
        resources={"TPU": 0},  # a TPU would be asked about at a metadata address
        object_store_memory=100 << 20,
        include_dashboard=False,
        runtime_env={"worker_process_setup_hook": stay_on_loopback},
        _node_ip_address="127.0.0.1",
        _temp_dir=sys.argv[1],
    )
    for line in sys.stdin:
        order, *arguments = json.loads(line)
        answer = globals()[order](*arguments)
        print(json.dumps(answer), file=answers, flush=True)
    serve.shutdown()
    ray.shutdown()
