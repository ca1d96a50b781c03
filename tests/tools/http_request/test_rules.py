"""The rules are pure functions: nothing here resolves a name or opens a socket."""

from ipaddress import IPv6Address, ip_address

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateway.tools.http_request import HttpRequestSettings
from gateway.tools.http_request.rules import HostRules, is_public
from gateway.toolspec import ToolError

NOT_PUBLIC = """
    0.0.0.0 0.1.2.3 10.0.0.1 100.64.0.1 127.0.0.1 127.9.9.9 168.63.129.16 169.254.0.1 172.16.0.1 192.0.0.192 192.0.2.1
    192.168.1.1 198.18.0.1 224.0.0.1 240.0.0.1 255.255.255.255
    :: ::1 ::127.0.0.1 ::ffff:10.0.0.1 64:ff9b::a00:1 64:ff9b:1::1 2001::1 2001:db8::1 2002:a00:1:: fc00::1 fd00::1
    fe80::1 fe80::1%eth0 fec0::1 ff02::1 ff0e::1
"""


@pytest.mark.parametrize("address", NOT_PUBLIC.split())
def test_a_star_does_not_reach_an_address_that_is_not_public(address):
    assert not HostRules(["*"]).allows_address("site.test", 443, ip_address(address))


@pytest.mark.parametrize("address", ["11.0.0.1", "172.32.0.1", "2600::1", "::ffff:11.0.0.1", "64:ff9b::b00:1"])
def test_a_public_address_needs_no_listing(address):
    assert HostRules(["site.test"]).allows_address("site.test", 443, ip_address(address))


@given(st.ip_addresses(v=4), st.sampled_from(["::ffff:", "64:ff9b::"]))
def test_wrapping_an_address_in_ipv6_does_not_change_the_verdict(address, prefix):
    assert is_public(IPv6Address(f"{prefix}{address}")) == is_public(address)


@pytest.mark.parametrize(
    ("entry", "host", "port", "allowed"),
    [
        ("api.site.test", "api.site.test", 443, True),
        ("API.Site.test.", "api.SITE.test.", 8443, True),
        ("api.site.test", "api.site.test.other.test", 443, False),
        ("site.test", "api.site.test", 443, False),
        ("*.site.test", "a.b.site.test", 443, True),
        ("*.site.test", "site.test", 443, False),
        ("*.site.test", "notsite.test", 443, False),
        ("site.test:8443", "site.test", 443, False),
        ("bücher.test", "xn--bcher-kva.test", 443, True),
        ("*:443", "site.test", 22, False),
        ("10.0.0.0/8", "10.1.2.3", 80, True),
        ("10.0.0.0/8", "site.test", 80, False),
        ("[fd00::1]:80", "fd00:0::1", 80, True),
        ("fd00::/8", "10.0.0.1", 80, False),
    ],
)
def test_a_host_is_matched_whole(entry, host, port, allowed):
    assert HostRules([entry]).allows_host(host, port) is allowed


@pytest.mark.parametrize(
    ("entries", "host", "address", "allowed"),
    [
        (["wiki.test"], "wiki.test", "10.0.0.5", False),
        (["wiki.test", "10.0.0.0/24"], "wiki.test", "10.0.0.5", True),
        (["wiki.test", "10.0.0.0/24"], "wiki.test", "10.0.1.5", False),
        (["wiki.test", "10.0.0.5:8080"], "wiki.test", "10.0.0.5", False),
        (["localhost"], "localhost", "::1", True),
        (["localhost"], "localhost", "10.0.0.5", False),
        (["localhost", "*"], "wiki.test", "127.0.0.1", False),
    ],
)
def test_a_private_address_must_itself_be_listed(entries, host, address, allowed):
    assert HostRules(entries).allows_address(host, 443, ip_address(address)) is allowed


def test_only_the_allowed_addresses_of_a_name_are_tried():
    resolved = ["10.0.0.5", "2600::1", "11.0.0.1", "2600::1"]

    assert HostRules(["*"]).reachable("site.test", 443, resolved) == [ip_address("2600::1"), ip_address("11.0.0.1")]


def test_a_name_with_only_private_addresses_is_refused_without_showing_them():
    with pytest.raises(ToolError, match="private address that allow_hosts does not list") as raised:
        HostRules(["*"]).reachable("site.test", 443, ["10.0.0.5", "::1"])

    assert "10.0.0.5" not in str(raised.value)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"allow_hosts": ["https://site.test"]}, "no scheme or path"),
        ({"allow_hosts": ["site.test/v1"]}, "no scheme or path"),
        ({"allow_hosts": ["*site.test"]}, "is not a host"),
        ({"allow_hosts": ["10.0.0.*"]}, "10.0.0.0/8"),
        ({"allow_hosts": [""]}, "is not a host"),
        ({"allow_hosts": ["*"], "credentials": {"*.site.test": {"X-Key": "s3cret"}}}, "one exact host"),
        ({"allow_hosts": ["a.test"], "credentials": {"b.test": {"X-Key": "s3cret"}}}, "b.test is not in allow_hosts"),
        ({"allow_hosts": ["a.test"], "credentials": {"a.test": {"X-Key": "s3cret\nX: y"}}}, "one line"),
    ],
)
def test_a_bad_setting_is_named_and_no_secret_is_shown(settings, message):
    with pytest.raises(msgspec.ValidationError, match=message) as raised:
        msgspec.convert(settings, HttpRequestSettings)

    assert "s3cret" not in str(raised.value)
