import httpx
import pytest

from headrace.api.http.app import create_app
from tests.service.scripted import scripted_service


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def connect(tiny_model):
    """The application in process, over a scripted engine."""

    def connect(url="http://127.0.0.1:30000", **args):
        service, engine = scripted_service(tiny_model, **args)
        return httpx.AsyncClient(transport=httpx.ASGITransport(create_app(service)), base_url=url), engine

    return connect
