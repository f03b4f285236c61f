"""Plays one random script over asyncio's TCP and over our streams, and says where we do worse.

    python -m tests.streams.differential FIRST_SEED COUNT

Each end is a process that is told one step at a time. A step's actions follow each other with no
turn of the loop. A read takes all that the peer has written, so what it gets hangs on no clock.
"""

import asyncio
import gc
import json
import logging
import multiprocessing
import os
import random
import signal
import ssl
import sys
import threading
import time
from typing import NamedTuple

import trustme
import uvloop

import rdmacm_core as rdma
from rdmacm_core import aio
from tests.support.targets import own_loopback

TIMEOUT = 1.0
"""Every timeout that an open stream has is this long."""
PAUSE = 1.3 * TIMEOUT
SETTINGS = {"backend": "soft", "linger": TIMEOUT, "keepalive": 0.1, "keepalive_timeout": TIMEOUT}
SIZES = [1, 3, 100, 5000, 70_000, 300_000, 1_000_000, 2_500_000, 6_000_000]
DATA = random.Random(0).randbytes(8_000_000)
LEFT_AT_EXIT = 4_000_000
"""The manual's limit: with more unread, a process that exits needs its peer to read meanwhile."""
EXITS = ["return", "raise", "close the loop", "leave the loop"]
TRANSPORTS = "ib", "iwarp", "roce", "shm"
SIDES = "client", "server"
AT_ONCE = 6


class Script(NamedTuple):
    seed: int
    loop: str
    tls: bool
    transport: str
    steps: list


def make_script(seed):
    rng, tls = random.Random(seed), bool(seed & 1)
    steps, pauses = [], 2
    written, read = dict.fromkeys(SIDES, 0), dict.fromkeys(SIDES, 0)
    state = dict.fromkeys(SIDES, "open")
    weights = {"write": 8, "drain": 4, "read": 3, "pause": 0.7, "write_eof": 1, "close": 1.5}
    weights |= {"abort": 0.7, "exit": 1.5}
    for _ in range(rng.randint(2, 9)):
        side, peer = rng.sample(SIDES, 2)
        actions = []
        for kind in rng.choices(list(weights), weights.values(), k=rng.randint(1, 5)):
            reading = state[side] in ("open", "write_eof")
            if state[side] == "exit":
                break
            if kind == "write" and state[side] == "open":
                size = min(rng.choice(SIZES), len(DATA) - written[side])
                actions.append((kind, written[side], size))
                written[side] += size
            elif kind == "read" and reading:
                actions.append((kind, written[peer]))
                read[side] = written[peer]
            elif kind == "drain" and reading:
                actions.append((kind,))
            elif kind == "pause" and pauses:
                actions.append((rng.choice(["sleep", "block"]),))
                pauses -= 1
            elif (kind == "write_eof" and state[side] == "open" and not tls) or (
                kind in ("close", "abort") and reading
            ):
                actions.append((kind,))
                state[side] = kind
            elif kind == "exit" and written[side] - read[peer] <= LEFT_AT_EXIT:
                actions.append((kind, rng.choice(EXITS)))
                state[side] = kind
        if actions:
            steps.append((side, actions))
    # One end finishes, the other reads to the end and finishes, and the first reads the rest.
    first, second = sorted(rng.sample(SIDES, 2), key=lambda side: state[side] == "open")
    if state[first] == "open":
        state[first] = "close" if tls else "write_eof"
        steps.append((first, [(state[first],)]))
    for side in second, first:
        if state[side] in ("open", "write_eof"):
            steps.append((side, [("read", len(DATA) + 1), ("close",)]))
    alive = [side for side in SIDES if state[side] != "exit"]
    steps += [(side, [("wait_closed",)]) for side in alive]
    steps += [(side, [("exit", "return")]) for side in alive]
    loop = "uvloop" if seed & 2 else "asyncio"
    return Script(seed, loop, tls, rng.choice(TRANSPORTS), steps)


class End:
    """One end of the stream, in a process of its own."""

    def __init__(self, pipe):
        self.pipe = pipe
        self.outcome = {"read": 0, "intact": True, "errors": {}}
        self.drains = []

    async def hear(self):
        loop, ready = asyncio.get_running_loop(), asyncio.Event()
        loop.add_reader(self.pipe.fileno(), ready.set)
        await ready.wait()
        loop.remove_reader(self.pipe.fileno())
        os.set_blocking(self.pipe.fileno(), True)  # uvloop has changed it.
        return self.pipe.recv()

    async def meet(self, side, url, context):
        options = {"ssl": context, "ssl_shutdown_timeout": TIMEOUT} if context else {}
        if side == "client":
            port = await self.hear()
            options |= {"server_hostname": "127.0.0.1"} if context else {}
            if url:
                return await aio.open_connection(f"{url}:{port}", **options, **SETTINGS)
            return await asyncio.open_connection("127.0.0.1", port, **options)
        accepted = asyncio.Queue()

        def on_client(*ends):
            accepted.put_nowait(ends)

        if url:
            server = await aio.start_server(on_client, f"{url}:0", **options, **SETTINGS)
        else:
            server = await asyncio.start_server(on_client, "127.0.0.1", 0, **options)
        self.pipe.send(server.port if url else server.sockets[0].getsockname()[1])
        ends = await accepted.get()
        server.close()
        return ends

    async def play(self, *how):
        """Returns the way to exit."""
        asyncio.get_running_loop().set_exception_handler(
            lambda _, report: self.outcome["errors"].setdefault("loop", repr(report))
        )
        self.reader, self.writer = await self.meet(*how)
        while True:
            self.pipe.send(self.outcome)
            for kind, *details in await self.hear():
                if kind == "exit":
                    self.pipe.send(self.outcome)
                    if details == ["raise"]:
                        raise ZeroDivisionError
                    return
                await self.noting_errors(kind, self.act(kind, *details))
            await asyncio.sleep(0.01)

    async def noting_errors(self, kind, action):
        try:
            await action
        except (OSError, RuntimeError) as error:  # The latter is uvloop's, for a closed transport.
            self.outcome["errors"].setdefault(kind, repr(error))

    async def act(self, kind, *details):
        match kind, *details:
            case "write", start, size:
                self.writer.write(DATA[start : start + size])
            case "read", total:
                await self.read(total)
            case ("drain",):  # One that the peer holds up goes on beside the script.
                drain = asyncio.create_task(self.noting_errors(kind, self.writer.drain()))
                self.drains.append(drain)
                await asyncio.wait([drain], timeout=0.1)
            case ("sleep",):
                await asyncio.sleep(PAUSE)
            case ("block",):
                time.sleep(PAUSE)
            case ("abort",):
                self.writer.transport.abort()
            case ("write_eof",):
                self.writer.write_eof()
            case ("close",):
                self.writer.close()
            case ("wait_closed",):  # Two that have closed on each other's bytes wait for ever.
                closed = asyncio.create_task(self.noting_errors(kind, self.writer.wait_closed()))
                if not (await asyncio.wait([closed], timeout=3 * TIMEOUT))[0]:
                    self.outcome["errors"][kind] = "it hangs"

    async def read(self, total):
        outcome = self.outcome
        while (left := total - outcome["read"]) and (data := await self.reader.read(left)):
            outcome["intact"] &= DATA.startswith(data, outcome["read"])
            outcome["read"] += len(data)


def be_an_end(script, side, url, context, pipe):
    signal.alarm(60)
    logging.disable()
    leaving = next(
        a[1] for s, actions in script.steps for a in actions if (s, a[0]) == (side, "exit")
    )
    new_loop = uvloop.new_event_loop if script.loop == "uvloop" else asyncio.new_event_loop
    global end  # Until the exit, so that no finalizer closes the stream for us.
    end = End(pipe)
    if leaving in ("return", "raise"):
        sys.excepthook = lambda kind, *rest: (
            kind is ZeroDivisionError or sys.__excepthook__(kind, *rest)
        )
        with asyncio.Runner(loop_factory=new_loop) as runner:
            runner.run(end.play(side, url, context))
    else:
        (loop := new_loop()).run_until_complete(end.play(side, url, context))
        if leaving == "close the loop":
            loop.close()
    sys.exit()


def url_for(transport):
    return f"{transport}://{own_loopback() if transport == 'roce' else '127.0.0.1'}"


def play(script, contexts, ours):
    """What each side saw."""
    url = url_for(script.transport) if ours else None
    pipes, pids = {}, {}
    for side in SIDES:
        pipes[side], theirs = multiprocessing.Pipe()
        if not (pid := os.fork()):
            be_an_end(script, side, url, contexts[side] if script.tls else None, theirs)
        pids[side] = pid
        theirs.close()
    pipes["client"].send(pipes["server"].recv())
    outcomes = {side: pipes[side].recv() for side in SIDES}
    for side, actions in script.steps:
        pipes[side].send(actions)
        outcomes[side] = pipes[side].recv()
        if actions[-1][0] == "exit":
            status = os.waitstatus_to_exitcode(os.waitpid(pids[side], 0)[1])
            assert status == (actions[-1][1] == "raise"), (script, status)
    return outcomes


def is_worse(ours, tcp):
    return (
        not ours["intact"]
        or ours["read"] < tcp["read"]
        or ("read" in ours["errors"] and "read" not in tcp["errors"])
        or bool(ours["errors"] and not tcp["errors"])
    )


def compare(script, contexts):
    """TCP has races of its own, so we are worse only if it does better three times running."""
    ours, worse = play(script, contexts, ours=True), SIDES
    for _ in range(3):
        tcp = play(script, contexts, ours=False)
        if not (worse := [side for side in worse if is_worse(ours[side], tcp[side])]):
            break
    return {"worse": worse, "ours": ours, "tcp": tcp, **script._asdict()}


def main(first, count):
    contexts = {
        "client": ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT),
        "server": ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER),
    }
    authority = trustme.CA()
    authority.issue_cert("127.0.0.1").configure_cert(contexts["server"])
    authority.configure_trust(contexts["client"])
    for transport in TRANSPORTS:  # Load each once, not in every process.
        rdma.listen(f"{url_for(transport)}:0", backend="soft").close()
    while threading.active_count() > 1:
        time.sleep(0.01)
    gc.freeze()  # Or each exit goes through all that we have imported.
    for share in range(AT_ONCE):  # Most of the time goes on pauses.
        if not os.fork():
            for seed in range(first + share, first + count, AT_ONCE):
                os.write(1, f"{json.dumps(compare(make_script(seed), contexts))}\n".encode())
            os._exit(0)
    for _ in range(AT_ONCE):
        os.wait()


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
