"""The addresses that a decode worker connects to. Lookups and connections are faked, so nothing is sent."""

import socket

import pytest

from headrace.features.disaggregation.transport import addresses
from headrace.features.disaggregation.transport.addresses import PeerAllowlist
from headrace.features.disaggregation.transport.wire import PeerError

pytestmark = pytest.mark.anyio

PRIVATE = [
    *("127.0.0.1", "127.9.9.9", "::1", "0.0.0.0", "::"),
    *("10.1.2.3", "172.31.0.1", "192.168.0.7", "100.64.0.1", "fd12::1", "::ffff:10.1.2.3"),
]
PUBLIC = [
    "203.0.113.7",
    "172.32.0.1",
    "100.128.0.1",
    "224.0.0.1",
    "2001:db8::1",
    "::ffff:203.0.113.7",
    "64:ff9b::a01:203",
]
LINK_LOCAL_OR_METADATA = ["169.254.169.254", "::ffff:169.254.169.254", "fe80::1", "100.100.100.200", "fd00:ec2::254"]


@pytest.fixture
def called(monkeypatch):
    """The addresses that would have been connected to. A name such as `a+b` resolves to `a` and `b`."""
    noted = []

    async def resolve(host, port):
        return [(socket.AF_INET6 if ":" in each else socket.AF_INET, (each, port)) for each in host.split("+")]

    async def connect(_, address):
        noted.append(address[0])

    monkeypatch.setattr(addresses, "_resolve", resolve)
    monkeypatch.setattr(addresses, "_connect", connect)
    return noted


@pytest.mark.parametrize("host", PRIVATE)
async def test_loopback_and_private_networks_are_called_by_default(called, host):
    await PeerAllowlist().connect(host, 8998)
    assert called == [host]


@pytest.mark.parametrize("host", PUBLIC + LINK_LOCAL_OR_METADATA)
async def test_no_other_address_is_called(called, host):
    with pytest.raises(PeerError, match=r"no private network.*--disaggregation-peers") as caught:
        await PeerAllowlist().connect(host, 8998)
    assert (caught.value.status, called) == (403, [])


async def test_each_address_of_a_name_is_judged_by_itself(called):
    await PeerAllowlist().connect("203.0.113.7+10.0.0.1", 8998)
    assert called == ["10.0.0.1"]


async def test_a_list_replaces_the_default(called):
    await PeerAllowlist(["203.0.113.0/24"]).connect("10.0.0.1+::ffff:203.0.113.7", 8998)
    assert called == ["::ffff:203.0.113.7"]
