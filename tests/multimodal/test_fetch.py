import asyncio
import threading

import pytest

from headrace.core.errors import LaunchError
from headrace.core.multimodal import ImageError
from headrace.multimodal import fetch
from headrace.multimodal.fetch import ImageFetcher
from tests.multimodal.hosts import web_host


@pytest.fixture
def host():
    with web_host() as host:
        host.pages["/image"] = (200, {}, b"pixels")
        yield host


@pytest.fixture
def other():
    with web_host() as other:
        other.pages["/image"] = (200, {}, b"others")
        yield other


def download(url, *allowed):
    return asyncio.run(ImageFetcher(allowed, max_bytes=100).fetch(url))


def test_no_host_is_allowed_by_default(host):
    with pytest.raises(ImageError, match="--allowed-media-domains"):
        download(f"{host.url}/image")
    assert host.asked == []


def test_a_host_without_a_port_allows_each_of_its_ports(host, other):
    assert [download(f"{each.url}/image", "127.0.0.1") for each in (host, other)] == [b"pixels", b"others"]


@pytest.mark.parametrize(
    "form", ["http://{other}/image", "http://{host}@{other}/image", "http://{other}/image#@{host}/"]
)
def test_only_the_host_that_would_be_reached_counts(host, other, form):
    with pytest.raises(ImageError, match=f"names the host '{other.name}'"):
        download(form.format(host=host.name, other=other.name), host.name)
    assert other.asked == []


def test_every_redirect_is_checked(host, other):
    host.pages["/near"] = (301, {"location": "far"}, b"")
    host.pages["/far"] = (307, {"location": f"//{other.name}/image"}, b"")
    with pytest.raises(ImageError, match=f"redirects to the host '{other.name}'"):
        download(f"{host.url}/near", host.name)
    assert (host.asked, other.asked) == (["/near", "/far"], [])
    assert download(f"{host.url}/near", host.name, other.name) == b"others"


def test_a_redirect_cannot_reach_a_file(host, tmp_path):
    (tmp_path / "image").write_bytes(b"secret")
    host.pages["/file"] = (302, {"location": (tmp_path / "image").as_uri()}, b"")
    with pytest.raises(ImageError, match="other than an http"):
        download(f"{host.url}/file", host.name)


def test_a_proxy_in_the_environment_is_not_used(host, other, monkeypatch):
    monkeypatch.setenv("http_proxy", other.url)
    monkeypatch.setenv("no_proxy", "")
    assert download(f"{host.url}/image", host.name) == b"pixels"
    assert other.asked == []


@pytest.mark.parametrize(
    ("page", "cause"),
    [
        ((404, {}, b""), "status 404"),
        ((302, {"location": "/page"}, b""), "more than 5 times"),
        ((200, {"content-length": "101"}, b""), "100 bytes"),
        ((200, {}, bytes(101)), "100 bytes"),
        ((200, {"content-length": "50"}, b"short"), "did not download"),
    ],
)
def test_a_bad_response_is_refused_by_its_cause(host, page, cause):
    host.pages["/page"] = page
    with pytest.raises(ImageError, match=cause):
        download(f"{host.url}/page", host.name)


def test_a_silent_host_times_out(host, monkeypatch):
    release = threading.Event()
    host.pages["/slow"] = (200, {}, lambda: release.wait() and b"")
    monkeypatch.setattr(fetch, "FETCH_TIMEOUT_SECONDS", 0.05)
    try:
        with pytest.raises(ImageError, match="within"):
            download(f"{host.url}/slow", host.name)
    finally:
        release.set()


@pytest.mark.parametrize("entry", ["", "*", "http://127.0.0.1", "127.0.0.1/images", "127.0.0.1:port"])
def test_an_entry_must_be_a_host(entry):
    with pytest.raises(LaunchError, match="--allowed-media-domains"):
        ImageFetcher([entry], 100)
