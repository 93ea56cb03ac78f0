"""Which origins a server serves, under each way of launching it."""

import pytest

from headrace.api.http.origins import parse_origins
from headrace.core.errors import LaunchError

pytestmark = pytest.mark.anyio

PREFLIGHT = {"access-control-request-method": "POST", "access-control-request-headers": "content-type"}


@pytest.mark.parametrize("host", ["127.0.0.1", "0.0.0.0"])
@pytest.mark.parametrize("admin_key", [None, "admin"])
async def test_only_an_allowed_origin_gets_cors_and_an_answer(connect, host, admin_key):
    origins = ("tauri://localhost", "HTTPS://App.example:443/")
    http, _ = connect(host=host, admin_api_key=admin_key, allowed_origins=origins)
    for origin, allowed in [
        ("tauri://localhost", True),
        ("https://app.example", True),
        ("https://app.example.org", False),
        ("http://app.example", False),
        ("null", False),
    ]:
        preflight = await http.options("/open_session", headers={"origin": origin} | PREFLIGHT)
        response = await http.post("/open_session", headers={"origin": origin})
        assert (preflight.status_code, response.status_code) == ((200, 200) if allowed else (400, 403))
        assert response.headers.get("access-control-allow-origin") == (origin if allowed else None)
    assert (await http.get("/open_session", headers={"user-agent": "Mozilla/5.0"})).status_code == 403


@pytest.mark.parametrize(("site", "status"), [("same-origin", 200), ("cross-site", 403)])
async def test_the_status_page_works_behind_an_https_proxy(connect, site, status):
    http, _ = connect()
    headers = {"origin": "https://llm.example", "sec-fetch-site": site}
    assert (await http.post("/abort_request", json={}, headers=headers)).status_code == status


@pytest.mark.parametrize(
    "value", ["*", "null", "https://*.example", "localhost:3000", "http://a/app", "http://a,http://b", "http://a:99999"]
)
def test_a_value_that_is_not_one_origin_is_refused(value):
    with pytest.raises(LaunchError, match="--allowed-origins cannot be"):
        parse_origins([value])
