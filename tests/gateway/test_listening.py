"""How a gateway's ports are opened."""

import socket

import pytest

from batchline.core.errors import ConfigError
from batchline.gateway.listening import UNREAD_S, open_ports, places


def test_each_process_has_the_same_free_ports_and_only_the_first_has_metrics():
    addresses = dict.fromkeys(["http", "grpc", "metrics"], ("localhost", 0))
    first, second = open_ports(addresses, 2)
    ours, theirs = places(addresses, first), places(addresses, second)
    assert ours.pop("metrics") not in theirs.values()
    assert ours == theirs
    assert ours["http"] != ours["grpc"]
    for sockets in (*first.values(), *second.values()):
        assert len({listener.getsockname()[1] for listener in sockets}) == 1
        for listener in sockets:
            listener.close()


def test_a_connection_has_the_kernel_limit_how_long_its_client_may_not_read():
    [listeners] = open_ports({"http": ("127.0.0.1", 0)})
    with (
        listeners["http"][0] as listener,
        socket.create_connection(listener.getsockname()),
        listener.accept()[0] as accepted,
    ):
        assert accepted.getsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT) == UNREAD_S * 1000
        assert accepted.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)


def test_a_host_that_is_no_name_is_given_as_the_cause():
    with pytest.raises(ConfigError, match=r"cannot listen on a\.\.b:0: .*choose another --host"):
        open_ports({"http": ("a..b", 0)})
