from pathlib import Path

import pytest


def pytest_ignore_collect(collection_path: Path, config: pytest.Config):
    """Collecting these tests downloads llama.cpp's source, so they are skipped unless their marker is selected."""
    return True if config.option.markexpr != "templates" else None


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.is_relative_to(Path(__file__).parent):
            item.add_marker(pytest.mark.templates)
