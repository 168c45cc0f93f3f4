"""Node 0's address, and this machine's way to it."""

import errno
import ipaddress
import re
import socket
from contextlib import suppress
from typing import NamedTuple

import psutil

from zlaunch.errors import UsageError

LOOPBACK = "127.0.0.1"
_KEY = "launch.address"


class Address(NamedTuple):
    host: str
    port: int

    @classmethod
    def parse(cls, text: str, usual_port: int) -> "Address":
        with suppress(ValueError):
            return cls(str(ipaddress.IPv6Address(text)), usual_port)
        parts = re.fullmatch(r"(?:\[([^\[\]]+)\]|([\w.-]+))(?::([0-9]{1,5}))?", text.strip(), re.ASCII)
        if not parts or not 0 < (port := int(parts[3] or usual_port)) < 2**16:
            raise UsageError(f"{text[:100]} is not HOST or HOST:PORT. Write it like 10.0.0.1:29500.", _KEY)
        return cls(parts[1] or parts[2], port)

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    def resolved(self) -> "Address":
        """With a number for its host. All nodes must pick the same one of a name's, so IPv4 comes first."""
        try:
            _, *_, (host, *_) = min(socket.getaddrinfo(self.host, self.port, type=socket.SOCK_STREAM))
        except (OSError, UnicodeError):
            raise UsageError(f"{self.host} is not known to this machine. Check it, or give its IP.", _KEY) from None
        if ipaddress.ip_address(host).is_unspecified:
            raise UsageError(f"{host} means every interface. Give the one at which the others reach node 0.", _KEY)
        return Address(str(host), self.port)

    @property
    def is_loopback(self) -> bool:
        return ipaddress.ip_address(self.host).is_loopback

    def listen(self) -> socket.socket:
        """On this address alone."""
        family = socket.AF_INET6 if ":" in self.host else socket.AF_INET
        try:
            return socket.create_server(self, family=family, backlog=socket.SOMAXCONN)
        except OSError as error:
            problem = {
                errno.EADDRINUSE: f"port {self.port} of {self.host} is in use, by another program or by another "
                "node 0. End that, or choose another port with HOST:PORT on every node.",
                errno.EADDRNOTAVAIL: f"{self.host} is not an address of this machine, which is node 0. Give one that "
                "`ip address` lists here (a cloud's public IP often is not), or give this node another node_rank.",
            }.get(error.errno or 0, f"can't listen on {self} ({error.strerror}). Choose another port.")
            raise UsageError(problem, _KEY) from None


def interface_of(own_host: str) -> str:
    """The name of the interface that has this address of ours."""
    if ipaddress.ip_address(own_host).is_loopback:
        return "lo"
    for name, addresses in psutil.net_if_addrs().items():
        if any(one.address.partition("%")[0] == own_host.partition("%")[0] for one in addresses):
            return name
    raise UsageError(f"no interface of this machine has the address {own_host}. Give one of `ip address`.", _KEY)
