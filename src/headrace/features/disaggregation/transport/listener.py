"""Opens the socket on which a prefill worker accepts decode workers."""

import logging
import socket

from headrace.core.errors import LaunchError

logger = logging.getLogger(__name__)


def listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    both_families = family == socket.AF_INET6 and socket.has_dualstack_ipv6()
    try:
        listener = socket.create_server(
            (host, port), family=family, backlog=socket.SOMAXCONN, dualstack_ipv6=both_families
        )
    except OSError as error:
        advice = "choose another --disaggregation-bootstrap-port"
        raise LaunchError(f"cannot serve KV transfers on {host} port {port} ({error.strerror}); {advice}") from error
    listener.setblocking(False)
    logger.info("Serving KV transfers on %s port %d", host, listener.getsockname()[1])
    return listener
