"""The processes of a soak: a server and a client that last, and victims that do not."""

import gc
import random
import select
import threading
import time
import traceback
from contextlib import contextmanager, nullcontext, suppress

import rdmacm_core as rdma
from rdmacm_core.config import resolve
from rdmacm_core.testing import Faults
from tests.soak.traffic import Conversation, Deadlines, Violation
from tests.soak.usage import measure

CLIENT_THREADS = 2


class Role:
    """It tells the supervisor tuples that start with a word, and hears "rest", "work" or "stop"."""

    def __init__(self, parent, url, options, seed):
        self.parent, self.options = parent, options
        self.rng = random.Random(seed)
        self.config = resolve(
            url,
            None,
            {
                "keepalive": options.patience / 20,
                "keepalive_timeout": options.patience / 3,
                "connect_timeout": options.patience,
                "handshake_timeout": options.patience / 2,
                "linger": options.patience,
            },
        )
        self.watch = Deadlines(options.slack)
        self.working = threading.Event()
        self.working.set()
        self.busy = set()
        self._telling = threading.Lock()

    def tell(self, *message):
        with self._telling:
            self.parent.tell(message)

    def probe(self, prepare):
        """Learn the device through an id of our own, and make its link lossy where it can be."""
        config = self.config
        self.id = rdma.CmId(
            transports=config.transports, backend=config.backend, settings=config.settings
        )
        prepare(self.id)
        capabilities = self.id.capabilities
        self.one_sided = capabilities.read and capabilities.write
        if self.options.loss and hasattr(self.id.device, "impair"):
            shares = dict.fromkeys(("loss", "duplication", "reordering"), self.options.loss)
            self.id.device.impair(**shares, seed=self.rng.getrandbits(32))

    def start(self, work, *arguments):
        def run():
            try:
                work(*arguments)
            except Violation as violation:
                self.tell("violation", str(violation))
            except BaseException:
                self.tell("violation", traceback.format_exc())

        threading.Thread(target=run, daemon=True).start()

    @contextmanager
    def conversation(self, connection, identity):
        talk = Conversation(connection, identity, random.Random(identity), self.options, self.watch)
        try:
            yield talk
        finally:
            counts = {"messages": talk.received, "bytes": talk.bytes, "cancelled": talk.cancelled}
            self.tell("count", counts | {"retransmits": connection.stats.retransmits or 0})
            with self.watch("abort", 0):
                connection.abort()

    @contextmanager
    def at_work(self):
        self.busy.add(token := object())
        try:
            yield
        finally:
            self.busy.remove(token)

    def obey(self, meanwhile=lambda: None):
        while True:
            for late in self.watch.take_late():
                self.tell("violation", late)
            if not select.select([self.parent], [], [], 0.1)[0]:
                meanwhile()
            elif self.parent.hear() == "work":
                self.working.set()
            else:
                self.working.clear()
                self.tell("usage", self.usage_at_rest())

    def usage_at_rest(self):
        """What the process holds once every conversation has ended."""
        deadline = time.monotonic() + 3 * self.options.patience
        time.sleep(0.1)
        while self.busy or len(rdma.resources()) > self.resting_ids:
            if time.monotonic() > deadline:
                self.tell("violation", f"conversations never ended: {rdma.resources()}")
                break
            time.sleep(0.05)
        gc.collect()
        time.sleep(self.options.patience / 30)  # The library's idle threads linger briefly.
        return measure()


class Server(Role):
    def run(self):
        listener = rdma.listen(self.config)
        self.probe(lambda id: id.bind_addr(self.config.addresses[0].with_port(0)))
        self.resting_ids = len(rdma.resources())
        self.tell("address", str(listener.addresses[0]))
        self.start(self.accept_all, listener)
        self.obey()

    def accept_all(self, listener):
        while True:
            with suppress(rdma.Timeout):
                with self.watch("accept", 0.2):
                    connection = listener.accept(timeout=0.2)
                self.start(self.serve, connection)
                del connection

    def serve(self, connection):
        identity = int.from_bytes(connection.private_data)
        with self.at_work(), self.conversation(connection, identity) as talk:
            with suppress(rdma.Timeout):  # The client was stopped, so it has lost its claim.
                talk.answer(self.one_sided)
                return self.tell("received", identity, talk.received)
            self.tell("received", identity, None)


class Client(Role):
    """Its connections are cut, closed and aborted under it, but it is always scheduled."""

    def run(self, address):
        self.address = address
        self.probe(lambda id: id.resolve_addr(resolve(address, None, {}).addresses[0]))
        self.resting_ids = len(rdma.resources())
        with Faults(self.id.transport, self.id.backend) as self.faults:
            for _ in range(CLIENT_THREADS):
                self.start(self.converse_for_ever, random.Random(self.rng.random()))
            self.obey(self.make_trouble)

    def make_trouble(self):
        if self.rng.random() < 0.5 / self.options.patience:
            self.faults.cut()
            self.tell("count", {"cuts": 1})

    def converse_for_ever(self, rng):
        while self.working.wait():
            with self.at_work():
                try:
                    self.converse(rng)
                except (ConnectionError, TimeoutError) as error:
                    self.tell("failed", type(self).__name__, type(error).__name__, str(error))

    def converse(self, rng):
        identity = rng.getrandbits(64)
        with self.watch("connect", self.options.patience):
            connection = rdma.connect(
                self.address, config=self.config, private_data=identity.to_bytes(8)
            )
        with self.conversation(connection, identity) as talk:
            if rng.random() < 0.2:
                return self.be_interrupted(talk, rng)
            talk.lead(self.one_sided)
            with self.watch("close", self.options.patience):
                connection.close()
            self.tell("sent", identity, talk.sent)

    def be_interrupted(self, talk, rng):
        """Have another thread end the connection in the middle of whatever it is doing."""

        def end(how):
            with suppress(ConnectionError, TimeoutError), self.watch(how, self.options.patience):
                getattr(talk.connection, how)()

        ending = threading.Timer(rng.uniform(0, 0.03), end, [rng.choice(["close", "abort"])])
        ending.start()
        with suppress(rdma.ConnectionClosed, rdma.InvalidState):
            talk.lead(self.one_sided)
        ending.join()
        self.tell("count", {"interrupted": 1})


class Victim(Client):
    """It is killed or stopped at any moment, so its calls have no deadlines. Its link may die."""

    def run(self, address):
        self.watch = lambda name, timeout: nullcontext()
        super().run(address)

    def obey(self, meanwhile):
        time.sleep(self.rng.uniform(0.2, self.options.patience / 2))
        self.faults.drop()
        self.tell("count", {"silenced": 1})
        self.parent.hear()
