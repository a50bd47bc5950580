"""A connection between rank 0 and every other rank, which no process group owns.

A collective cannot be cancelled, cannot tell that a rank has left, aborts the process if it is waiting at exit, and
ends with `destroy_process_group()`. A socket has none of those faults. The ranks find each other through torch's store,
and prove themselves with a secret that they get from there.
"""

import contextlib
import json
import os
import pickle
import secrets
import socket
import threading
import weakref
from collections.abc import Callable
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge
from typing import Any

import torch.distributed as dist

from gradlight.engine._compat import default_store, store_host

GONE = "gone"  # the kind of every connection's last message
_POLL_SECONDS, _CONNECT_SECONDS = 0.02, 10.0
_GOODBYE_SECONDS = 3.0  # for which a rank that closes at once still tries to reach rank 0, which would else wait for it


def our_store() -> dist.Store:
    return dist.PrefixStore("gradlight", default_store())


class _Link:
    """It has a thread that only reads, so sending waits for nothing but the network."""

    def __init__(self, connected: socket.socket) -> None:
        connected.settimeout(None)
        connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connected.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        self.socket, self.connection, self._sending = connected, Connection(connected.dup().detach()), threading.Lock()

    def send(self, data: bytes) -> None:
        with self._sending, contextlib.suppress(OSError, TypeError):  # its reader reports the loss
            self.connection.send_bytes(data)

    def close(self) -> None:
        self.connection.close()
        self.socket.close()


class Links:
    """Construction waits for nobody. A rank may connect late, or never.

    Args:
        name: the same on all ranks that are to meet.
        receive: gets the sender's rank and the message, on that connection's thread. It must not wait.
    """

    def __init__(self, name: str, rank: int, size: int, receive: Callable[[int, Any], None]) -> None:
        self._rank, self._size, self._receive = rank, size, receive
        self._store, self._key = our_store(), name
        self._store_host = store_host()
        self._links: dict[int, _Link] = {}
        self._sockets: list[socket.socket] = []  # all that a thread may be waiting on
        self._unsent: list[bytes] = []  # until rank 0 is reached
        self._lock, self._closed, self._threads = threading.RLock(), threading.Event(), list[threading.Thread]()
        self._linked = threading.Event()
        _open.add(self)
        if rank:
            self._start(self._connect)
        else:
            self._listen()

    @property
    def connected(self) -> bool:
        return self._rank == 0 or 0 in self._links

    def send(self, ranks: Any, message: Any) -> None:
        """What cannot arrive is dropped. A message to this rank itself is handled at once."""
        data = b""
        for rank in ranks:
            if rank == self._rank:
                self._receive(rank, message)
                continue
            data = data or pickle.dumps(message)
            with self._lock:
                if (link := self._links.get(rank)) is None and self._rank:
                    self._unsent = [*self._unsent[-255:], data]
            if link:
                link.send(data)

    def close(self, linger: float = 0) -> None:
        """With `linger`, it waits that long for rank 0 to close, and then goes on listening to it in the background."""
        if not self.connected:
            self._linked.wait(_GOODBYE_SECONDS)
        for thread in self._threads if linger else ():
            thread.join(linger)
        if linger and self.connected and self._threads[0].is_alive():
            return
        self._closed.set()
        for each in tuple(self._sockets):
            with contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
        for thread in tuple(self._threads):
            thread.join(1)

    def _start(self, target: Callable[..., object], *arguments: Any) -> None:
        self._threads.append(
            thread := threading.Thread(target=target, args=arguments, name="gradlight-link", daemon=True)
        )
        thread.start()

    def _listen(self) -> None:
        """Only on loopback, if it is known that all ranks are on this machine."""
        hosts = [each for each in (self._store_host, os.environ.get("MASTER_ADDR"), socket.gethostname()) if each]
        here = os.environ.get("LOCAL_WORLD_SIZE")
        on_one_machine = here == str(self._size) if here else hosts[0] in ("127.0.0.1", "localhost")
        if on_one_machine or os.environ.get("GLOO_SOCKET_IFNAME") in ("lo", "lo0"):
            server, hosts = socket.create_server(("127.0.0.1", 0), backlog=self._size), ["127.0.0.1"]
        else:
            both = socket.has_dualstack_ipv6()
            family = socket.AF_INET6 if both else socket.AF_INET
            server = socket.create_server(("", 0), family=family, backlog=self._size, dualstack_ipv6=both)
        secret = secrets.token_hex()
        server.settimeout(0.2)  # not every system wakes an `accept` when its socket is shut down
        self._sockets.append(server)
        self._store.set(self._key, json.dumps([socket.gethostname(), hosts, server.getsockname()[1], secret]))
        self._start(self._accept, server, secret.encode())

    def _accept(self, server: socket.socket, secret: bytes) -> None:
        with server:
            while not self._closed.is_set() and len(self._links) < self._size - 1:
                with contextlib.suppress(OSError):
                    self._start(self._serve, server.accept()[0], secret)

    def _connect(self) -> None:
        """The store may still hold an earlier run's address, at which nobody answers or the secret is another."""
        pause = _POLL_SECONDS
        while True:
            with contextlib.suppress(RuntimeError):  # the store ends with rank 0
                if self._store.check([self._key]):
                    name, hosts, port, secret = json.loads(self._store.get(self._key))
                    hosts = ["127.0.0.1" if name == socket.gethostname() else self._store_host, *hosts]
                    for host in dict.fromkeys(filter(None, hosts)):
                        with contextlib.suppress(OSError):
                            if self._serve(socket.create_connection((host, port), _CONNECT_SECONDS), secret.encode()):
                                return
            if self._closed.wait(pause := min(1.1 * pause, 1)):
                return

    def _serve(self, connected: socket.socket, secret: bytes) -> bool:
        """Reads a connection to its end. Nothing is unpickled before the other side has shown the secret."""
        self._sockets.append(connected)
        link, rank = _Link(connected), None
        with contextlib.closing(link), contextlib.suppress(OSError, EOFError, AuthenticationError):
            if self._closed.is_set():
                return False
            for step in (answer_challenge, deliver_challenge) if self._rank else (deliver_challenge, answer_challenge):
                step(link.connection, secret)
            link.send(str(self._rank).encode())
            rank = int(link.connection.recv_bytes())
            with self._lock:
                for data in self._unsent:
                    link.send(data)
                self._links[rank], self._unsent = link, []
            self._linked.set()
            while True:
                self._receive(rank, pickle.loads(link.connection.recv_bytes()))
        if rank is not None:
            self._receive(rank, (GONE, None))
        return rank is not None


_open: "weakref.WeakSet[Links]" = weakref.WeakSet()


def _let_go() -> None:
    """A forked child, such as a DataLoader's worker, must not keep a connection open after its rank has ended."""
    for links in tuple(_open):
        ends: list[_Link | socket.socket] = [*links._links.values(), *links._sockets]
        for each in ends:
            with contextlib.suppress(OSError):
                each.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_let_go)
