import ipaddress
import os
import socket

import pytest
from helpers import FAST, write_photos

import rootleaf
from rootleaf.api import outcomes

# So that the tests compute in float32 on every CPU, unless they ask for bfloat16.
os.environ["ONEDNN_MAX_CPU_ISA"] = "AVX2"


@pytest.fixture(scope="session", autouse=True)
def private_caches(tmp_path_factory):
    """Shared by the workers, so each program is compiled once."""
    base = tmp_path_factory.getbasetemp()
    shared = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ROOTLEAF_CACHE", str(shared / "cache"))
        patch.setenv("HF_HUB_OFFLINE", "1")
        patch.setenv("JAX_PLATFORMS", "cpu")
        patch.setenv("no_proxy", "127.0.0.1")
        yield


@pytest.fixture(autouse=True)
def no_network(monkeypatch):
    """Fail a test that looks up or connects to anything but loopback, before it does."""
    attempts = []
    connect, look_up = socket.socket.connect, socket.getaddrinfo

    def check(host):
        try:
            local = host == "localhost" or ipaddress.ip_address(host).is_loopback
        except ValueError:
            local = False
        if not local:
            attempts.append(host)
            raise OSError(f"tests do not use the network: {host}")

    def guarded_connect(self, address):
        if isinstance(address, tuple):
            check(address[0])
        return connect(self, address)

    def guarded_look_up(host, *args, **kwargs):
        check(host)
        return look_up(host, *args, **kwargs)

    monkeypatch.setattr(socket.socket, "connect", guarded_connect)
    monkeypatch.setattr(socket, "getaddrinfo", guarded_look_up)
    yield
    assert not attempts


@pytest.fixture(autouse=True)
def no_reports(request, monkeypatch):
    """A report takes longer than most runs here. The tests of reports ask for them."""
    if not request.node.get_closest_marker("reports"):
        monkeypatch.setattr(outcomes, "report", lambda *_: None)


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    return write_photos(tmp_path_factory.mktemp("photos"), {"train": 14, "val": 5})


@pytest.fixture(scope="session")
def trained(photos, tmp_path_factory, private_caches):
    """A finished run. Tests that change it work on a copy."""
    workdir = tmp_path_factory.mktemp("trained")
    rootleaf.train("tiny", photos, workdir, **FAST)
    return workdir
