"""The least that a transport can be: SEND alone, unacknowledged, over named pipes.

A listener is a FIFO, to which a client writes the token that names two FIFOs of its own. The
greetings are the example's. No event has a `detail`, since the contract asks for none.
"""

import errno
import os
import secrets
from contextlib import suppress
from pathlib import Path

from rdmacm_core import Address, EventType, PortSpace, RdmaOSError
from rdmacm_core import transport as contract
from rdmacm_core.pure import FrameStream, PureQueuePair
from rdmacm_core.transport import service
from rdmacm_core.verbs import WcStatus
from tests.support.example import load_example

unix = load_example()

TOKEN_SIZE = 16
MAX_FRAME = unix.REQUEST.size + unix.MAX_TRANSFER


class PipeQueuePair(PureQueuePair):
    """A SEND completes once the pipe has it, since the peer then gets it even if we close."""

    written = False

    def transmit(self):
        while self.pending():
            if not self.written:
                if (payload := self.gather()) is None:
                    return self.complete(WcStatus.LOC_PROT_ERR)
                self.stream.on_drained = self.on_drained
                self.stream.send(payload)
            self.written = self.stream.unsent > 0
            if self.written:
                return
            self.complete(WcStatus.SUCCESS)

    def on_drained(self):
        with self.pd.lock:
            self.transmit()

    def on_frame(self, frame):
        with self.pd.lock:
            if self.deliver(frame) is not WcStatus.SUCCESS:
                raise ValueError("a message found no room")  # The id hangs up.


class PipeId(unix.UnixId):
    def bind(self, address):
        if not address.opaque or self.owner.port_space is not PortSpace.TCP:
            raise contract.NotMine(f"{address} is not the path of a pipe")
        if address.host:
            try:
                self.make_fifo(address.host)
            except FileExistsError:
                raise RdmaOSError(f"{address} is in use", errno.EADDRINUSE) from None
        self.local_address = Address(address.host or secrets.token_hex(8), opaque=True)

    def make_fifo(self, path):
        os.mkfifo(path, 0o600)
        self.undo.callback(Path(path).unlink, missing_ok=True)

    def listen(self, backlog):
        self.door = os.open(self.local_address.host, os.O_RDWR | os.O_NONBLOCK)
        self.undo.callback(os.close, self.door)
        service.add_reader(self.door, self.on_stranger)
        self.undo.callback(service.remove_reader, self.door)
        self.undo.callback(self.turn_all_away)

    def turn_all_away(self):
        with suppress(BlockingIOError):
            while True:
                for fd in self.open_clients_pipes(os.read(self.door, TOKEN_SIZE).decode()):
                    os.close(fd)

    def open_clients_pipes(self, token):
        opened = []
        try:
            for end, mode in (("up", os.O_RDONLY), ("down", os.O_WRONLY)):
                opened.append(
                    os.open(f"{self.local_address.host}.{token}.{end}", mode | os.O_NONBLOCK)
                )
        except OSError:  # The client has given up.
            for fd in opened:
                os.close(fd)
            return ()
        return tuple(opened)

    def on_stranger(self):
        try:
            token = os.read(self.door, TOKEN_SIZE).decode()
        except BlockingIOError:  # A reader is now and then called with nothing to read.
            return
        if pipes := self.open_clients_pipes(token):
            stream = FrameStream(
                pipes,
                lambda frame: self.on_greeting(stream, Address(token, opaque=True), frame),
                lambda reason: self.dismiss(stream),
                MAX_FRAME,
            )
            patience = self.owner.settings.handshake_timeout
            self.strangers[stream] = service.call_later(patience, lambda: self.dismiss(stream))

    def create_qp(self, pd, init):
        self.qp = PipeQueuePair(pd, init)
        return self.qp

    def connect(self, param):
        door, token = self.peer_address.host, secrets.token_hex(8)
        try:
            knock = os.open(door, os.O_WRONLY | os.O_NONBLOCK)
        except OSError:
            return self.on_end("")
        self.local_address = Address(token, opaque=True)
        pipes = []
        # Only a FIFO's reader may open it for writing without waiting.
        for end, mode in (("down", os.O_RDONLY), ("up", os.O_RDWR)):
            self.make_fifo(f"{door}.{token}.{end}")
            pipes.append(os.open(f"{door}.{token}.{end}", mode | os.O_NONBLOCK))
        self.stream = FrameStream(tuple(pipes), self.on_frame, self.on_end, MAX_FRAME)
        self.greet(unix.CONNECT, param)
        self.timer = service.call_later(
            self.owner.settings.handshake_timeout,
            lambda: self.on_end("", EventType.UNREACHABLE, errno.ETIMEDOUT),
        )
        os.write(knock, token.encode())
        os.close(knock)

    def on_end(self, why, *failure):
        super().on_end("", *failure)


class PipeTransport(unix.UnixTransport):
    capabilities = contract.Capabilities(max_transfer_size=unix.MAX_TRANSFER)

    def create_id(self, owner):
        return PipeId(owner, self.device)


@contract.hookimpl
def rdmacm_plugin():
    return contract.Plugin(
        name="pipes",
        contract_version=1,
        settings=unix.UnixSettings,
        backends=[contract.BackendSpec("soft", PipeTransport)],
        parse_address=lambda text: Address(text, opaque=True),
    )
