"""A wildcard address as hidden endpoints on each transport, all on one port.

A backend that can bind the wildcard itself does so, unless an earlier backend of its plugin
already has some addresses and would collide with it. All others get an endpoint for each address.
"""

import logging
import socket
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from rdmacm_core.address import Address
from rdmacm_core.cm.choice import Choice
from rdmacm_core.cm.dispatch import Binding, Report, Upcalls, unclaimed
from rdmacm_core.errors import RdmaError
from rdmacm_core.events import EventType, Option
from rdmacm_core.runtime.service import Timer, service
from rdmacm_core.transport.contract import NotMine
from rdmacm_core.transport.ports import PORT_ATTEMPTS, PORT_TAKEN
from rdmacm_core.transport.registry import Fabric, note_fallback

log = logging.getLogger("rdmacm.cm")

RESCAN_INTERVAL = 2.0
"""Seconds between looks for addresses and devices that have come or gone."""


class FanOut:
    def __init__(
        self, choice: Choice, options: Mapping[Option, Any], upcalls: Upcalls, wildcard: Address
    ) -> None:
        self._choice, self._options, self._offer = choice, options, upcalls.offer
        self.address = wildcard
        self.endpoints: dict[tuple[Fabric, str], Binding] = {}
        self._backlog = 0
        self._timer: Timer | None = None
        self._expanded = False
        for attempts_left in reversed(range(1 if wildcard.port else PORT_ATTEMPTS)):
            try:
                self._open_all()
                return
            except BaseException as error:
                self.close()
                self.address = wildcard
                # The port that the first endpoint chose may be taken on another.
                if not attempts_left or getattr(error, "errno", None) not in PORT_TAKEN:
                    raise

    def listen(self, backlog: int) -> None:
        for endpoint in self.endpoints.values():
            endpoint.transport_id.listen(backlog)
        self._backlog = backlog
        if self._expanded:
            self._timer = service.call_later(RESCAN_INTERVAL, self._rescan)

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()
        while self.endpoints:
            self.endpoints.popitem()[1].close()

    def _on_report(self, key: tuple[Fabric, str], report: Report) -> None:
        """Let go of an endpoint whose device is gone. As on Linux, the user hears nothing."""
        if report.type is EventType.DEVICE_REMOVAL and key in self.endpoints:
            endpoint = self.endpoints[key]
            # A new dict, since the report may come from inside a loop over the old one.
            self.endpoints = {k: kept for k, kept in self.endpoints.items() if k != key}
            service.call_soon(endpoint.close)

    def _open_all(self) -> None:
        refusals: list[tuple[Fabric, OSError]] = []
        for fabric, address in self._wanted(refusals):
            try:
                self._open(fabric, address)
            except NotMine as refusal:
                refusals.append((fabric, refusal))
            except OSError as error:
                # Another of this process's ids, or another program, has the port itself.
                if address.is_wildcard or self._takes_other_ports(fabric, address):
                    raise
                refusals.append((fabric, error))
        served = {fabric.plugin.name for fabric, _ in self.endpoints}
        if self._choice.named:
            missing = [pair for pair in refusals if pair[0].plugin.name not in served]
            if missing:
                raise unclaimed(self.address, missing)
        if not served:
            raise unclaimed(self.address, refusals)
        for passed_over in refusals:
            log.debug("wildcard %s passes over %s: %s", self.address, *passed_over)
        note_fallback(next(iter(self.endpoints))[0], refusals)

    def _takes_other_ports(self, fabric: Fabric, address: Address) -> bool:
        """Whether it is our port that is taken there, and not the address that is unusable."""
        try:
            self._bind(fabric, address.with_port(0)).close()
        except OSError:
            return False
        return True

    def _bind(self, fabric: Fabric, address: Address) -> Binding:
        self._choice.check_fit(fabric, address)
        upcalls = Upcalls(partial(self._on_report, (fabric, address.host)), self._offer)
        endpoint = Binding(fabric, self._choice, self._options, upcalls)
        endpoint.open(address, lambda new: new.bind(address))
        return endpoint

    def _open(self, fabric: Fabric, address: Address) -> None:
        endpoint = self._bind(fabric, address.with_port(self.address.port))
        self.endpoints[fabric, address.host] = endpoint
        endpoint.owner.under_wildcard = True
        endpoint.go_live()
        if bound := endpoint.transport_id.local_address:
            self.address = self.address.with_port(bound.port)

    def _wanted(self, refusals: list[tuple[Fabric, OSError]]) -> Iterator[tuple[Fabric, Address]]:
        choice = self._choice
        taken: dict[str, set[str]] = {}
        for fabric in choice.fabrics:
            hosts = taken.setdefault(fabric.plugin.name, set())
            whole = (fabric, self.address.host) in self.endpoints
            if whole or (fabric.transport.binds_wildcard and not hosts):
                yield fabric, self.address
                continue
            addresses = [a for a in self._addresses_of(fabric) if a.host not in hosts]
            if not addresses:
                refusals.append((fabric, NotMine("it has no device with such an address")))
            for address in addresses:
                self._expanded = True
                hosts.add(address.host)
                yield fabric, address

    def _addresses_of(self, fabric: Fabric) -> list[Address]:
        choice = self._choice
        settings = choice.settings_for(fabric)
        addresses = fabric.transport.local_addresses(settings)
        if choice.device_name is not None:
            ports = [
                port
                for device in fabric.transport.devices(settings)
                if device.name == choice.device_name
                for port in device.ports
            ]
            own = {a for port in ports for a in (*port.addresses, port.native_address)}
            addresses = [address for address in addresses if address in own]
        families = {self.address.family}
        if not self._options.get(Option.AFONLY):
            families.add(socket.AF_INET)
        if fabric.spec.name == "kernel" and not choice.datagrams:
            families.add(socket.AF_UNSPEC)  # An adapter's GIDs.
        return list(dict.fromkeys(a for a in addresses if a.family in families))

    def _rescan(self) -> None:
        self._timer = service.call_later(RESCAN_INTERVAL, self._rescan)
        wanted = {(fabric, address.host): address for fabric, address in self._wanted([])}
        for key in self.endpoints.keys() - wanted.keys():
            self.endpoints.pop(key).close()
        for key in wanted.keys() - self.endpoints.keys():
            try:
                self._open(key[0], wanted[key])
                self.endpoints[key].transport_id.listen(self._backlog)
            except (OSError, RdmaError) as error:
                log.debug("wildcard %s cannot follow %s to %s: %s", self.address, *key, error)
                if failed := self.endpoints.pop(key, None):
                    failed.close()
