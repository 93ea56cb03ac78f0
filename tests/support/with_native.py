"""Runs pytest against another build of the kernels: `python -m tests.support.with_native LIBRARY PYTEST_ARGS...`."""

import importlib.util
import sys

import pytest

import headrace

if __name__ == "__main__":
    spec = importlib.util.spec_from_file_location("headrace._native", sys.argv[1])
    headrace._native = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(headrace._native)
    sys.exit(pytest.main(sys.argv[2:]))
