"""The entry point that benchmarks share, which turns errors and signals into a clean exit."""

import signal
import sys
from collections.abc import Callable

from headrace.clients.bench.errors import BenchmarkError


def run_main(main: Callable[[], None], interrupted: str = "Interrupted.") -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that its servers are stopped too
    try:
        main()
    except (BenchmarkError, OSError) as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit(interrupted)
