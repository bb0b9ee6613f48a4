"""The liveness port, the choice of an address, and the options of a private communicator."""

import contextlib
import socket
import types
from datetime import timedelta

import pytest
import torch.distributed as dist

import instep
from instep._torch.distributed import private_options
from instep._transport.peers import address, liveness
from instep._transport.peers.rendezvous import Rendezvous


def test_the_liveness_server_answers_only_its_own_job():
    server = liveness.LivenessServer("127.0.0.1", lambda message: {"echo": message})
    with socket.create_connection(server.address, 5) as stranger:
        stranger.sendall(b"GET / HTTP/1.0\r\n")
        assert stranger.recv(100) == b""
    peers = {0: (server.address, server.token), 1: (server.address, "wrong")}
    assert liveness.query(peers, {"a": 1}, 5) == {0: {"echo": {"a": 1}}}
    server.close()
    assert liveness.query(peers, {}, 5) == {0: liveness.REFUSED, 1: liveness.REFUSED}


def test_idle_and_slow_clients_hold_up_no_rank_and_are_dropped(monkeypatch):
    monkeypatch.setattr(liveness, "_CLIENT_TIMEOUT_S", 60)
    server = liveness.LivenessServer("127.0.0.1", lambda message: message)
    with contextlib.ExitStack() as stack:
        stack.callback(server.close)

        def idle():
            connection = stack.enter_context(socket.create_connection(server.address, 20))
            connection.sendall(b"half a line")
            return connection

        oldest, *_ = [idle() for _ in range(liveness._MAX_CLIENTS + 15)]
        assert liveness.query({0: (server.address, server.token)}, {"a": 1}, 20) == {0: {"a": 1}}
        assert oldest.recv(1) == b""
        monkeypatch.setattr(liveness, "_CLIENT_TIMEOUT_S", 0.2)
        assert idle().recv(1) == b""


def test_a_refusal_that_shows_as_a_broken_pipe(monkeypatch):
    def as_on_macos(*_):
        raise BrokenPipeError

    with socket.create_server(("127.0.0.1", 0)) as server:
        monkeypatch.setattr(socket.socket, "sendall", as_on_macos)
        assert liveness.query({0: (server.getsockname(), "")}, {}, 5) == {0: liveness.REFUSED}


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        ("", []),
        ("eth", ["eth0", "eth01"]),
        ("=eth0", ["eth0"]),
        ("ib,eth01", ["ib0", "eth01"]),
        ("^lo,eth", ["ib0"]),
        ("^=eth0,lo", ["eth01", "ib0"]),
    ],
)
def test_nccls_variable_is_read_as_nccl_does(setting, expected):
    assert address.nccl_interfaces(setting, ["lo", "eth0", "eth01", "ib0"]) == expected


@pytest.mark.parametrize(
    ("gloo", "nccl", "expected"), [("b", "a", "127.0.0.3"), ("", "a", "127.0.0.2"), ("c", "", None)]
)
def test_gloos_variable_comes_before_nccls(gloo, nccl, expected, monkeypatch):
    monkeypatch.setattr(address, "_addresses_by_interface", lambda: {"a": ["127.0.0.2"], "b": ["127.0.0.3"]})
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", gloo)
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", nccl)
    rendezvous = Rendezvous(dist.HashStore(), 0, [0], 5)
    if expected:
        assert address.choose(rendezvous, only_gloo=False) == expected
    else:
        with pytest.raises(instep.InstepError, match="Use one of a, b"):
            address.choose(rendezvous, only_gloo=False)


def test_private_options_take_the_users_settings_but_not_their_parent():
    kind = dist.ProcessGroupNCCL.Options if dist.is_nccl_available() else types.SimpleNamespace
    users = kind()
    users.config = getattr(users, "config", types.SimpleNamespace())
    users.is_high_priority_stream, users.config.max_ctas, users.split_color = True, 3, 77
    options = private_options(kind(), users, [2, 3], "label", timedelta(seconds=5))
    assert options.is_high_priority_stream and options.config.max_ctas == 3
    assert getattr(options, "split_color", None) != 77 and options.global_ranks_in_group == [2, 3]
