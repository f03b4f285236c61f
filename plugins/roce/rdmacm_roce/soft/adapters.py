"""This process's adapters, one for each local address, and which of them a client takes."""

import errno
import random
import socket
import weakref
from collections.abc import Iterator

from rdmacm_core import RdmaOSError
from rdmacm_core.transport import Address, NotMine, interface_addresses
from rdmacm_ib.cma import CmAgent
from rdmacm_ib.engine import Adapter, Port
from rdmacm_roce.soft.interfaces import device_name, interface_mtu, interface_of
from rdmacm_roce.soft.link import UdpLink
from rdmacm_roce.soft.routes import gid_for, route_to

_LOOPBACK_TRIES = 8


class Adapters:
    """Guarded by the service lock."""

    def __init__(self) -> None:
        # One lives while its link is open, or while a domain of it is kept.
        self._agents: weakref.WeakValueDictionary[str, CmAgent] = weakref.WeakValueDictionary()
        self._spare = _random_loopback()

    def agent_at(self, address: Address) -> CmAgent:
        """The adapter of a local address, which may not be open yet."""
        agent = self._agents.get(address.host)
        if agent and agent.adapter.is_open:
            return agent
        address = Address(address.host)
        if (interface := interface_of(address)) is None:
            raise NotMine(f"no interface of this host has {address.host}")
        try:
            mtu = interface_mtu(interface)
        except OSError as error:
            raise RdmaOSError(f"cannot ask {interface}: {error.strerror}", error.errno) from error
        if mtu is None:
            raise NotMine(f"the MTU of {interface} is too small for RoCE", errno.EINVAL)
        port = Port(gid=gid_for(address), mtu=mtu)
        if agent is None:
            adapter = Adapter(device_name(interface), UdpLink(address), [port])
            agent = self._agents[address.host] = CmAgent(adapter)
        agent.adapter.set_port(1, port)
        return agent

    def in_use(self, address: Address) -> bool:
        agent = self._agents.get(address.host)
        return agent is not None and agent.adapter.has_users

    def is_open(self, address: Address) -> bool:
        agent = self._agents.get(address.host)
        return agent is not None and agent.adapter.is_open

    def sources_for(self, destination: Address) -> Iterator[Address]:
        """The addresses to try for a client that names none; the next if the last was taken.

        A server on this machine has port 4791 of its own address, so its client needs another.
        """
        destination = Address(destination.host)
        if self.in_use(destination):
            yield destination
        elif (
            not destination.is_loopback and (source := route_to(destination).source) != destination
        ):
            yield source
        elif destination.family == socket.AF_INET:
            for _ in range(_LOOPBACK_TRIES):
                yield self._spare
                self._spare = _random_loopback()
        else:
            yield from _other_ipv6_addresses(destination)
            yield destination


def _random_loopback() -> Address:
    """Away from 127.0.x.y, where people put servers."""
    pick = random.SystemRandom().randrange
    return Address(f"127.{pick(1, 255)}.{pick(256)}.{pick(1, 255)}")


def _other_ipv6_addresses(destination: Address) -> list[Address]:
    """IPv6 has only one loopback address, but any of this host's can reach any other."""
    return [
        address
        for addresses in interface_addresses().values()
        for address in addresses
        if address.family == socket.AF_INET6
        and address != destination
        and not (address.is_link_local or destination.is_link_local)
    ]
