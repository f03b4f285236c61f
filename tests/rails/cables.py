"""A client's namespace and a server's, joined by two veth pairs that can be slowed and cut."""

import json
import subprocess
import sys
from pathlib import Path

from tests.support.namespaces import Namespace, running

SERVER_HOSTS = ["10.78.0.1", "10.78.1.1"]
ROOT = Path(__file__).parents[2]


class Cables:
    def __init__(self, stack):
        self._stack = stack
        self.server, self.client = self._sides = Namespace(stack), Namespace(stack)
        for link, host in enumerate(SERVER_HOSTS):
            self.server.ip(
                f"link add rail{link} type veth peer name rail{link} netns {self.client.pid}",
                f"address add {host}/24 dev rail{link}",
                f"link set rail{link} up",
            )
            self.client.ip(
                f"address add 10.78.{link}.2/24 dev rail{link}", f"link set rail{link} up"
            )
        chain = "chain cut { type filter hook input priority 0; }"
        self._on_both("nft", f"table inet cables {{ {chain}; }}")

    def limit(self, link, megabits):
        # With a burst below one GSO packet, the sender's own thread would pace each segment of it.
        shape = f"tbf rate {megabits}mbit burst 128kb limit 8mb"
        self._on_both("tc", *f"qdisc replace dev rail{link} root {shape}".split())

    def take_down(self, link):
        self.server.ip(f"link set rail{link} down")

    def drop_packets(self, link):
        self._on_both("nft", f'add rule inet cables cut iifname "rail{link}" drop')

    def reset_connections(self, link):
        rule = f'iifname "rail{link}" meta l4proto tcp reject with tcp reset'
        self._on_both("nft", f"add rule inet cables cut {rule}")

    def restore(self, link):
        self.server.ip(f"link set rail{link} up")
        self._on_both("nft", "flush chain inet cables cut")

    def start(self, side, module, *arguments):
        command = [*side.enter, sys.executable, "-m", module, *arguments]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
        return Program(self._stack.enter_context(running(*command, cwd=ROOT, **pipes)))

    def _on_both(self, *command):
        for side in self._sides:
            subprocess.run([*side.enter, *command], check=True)


class Program:
    """A process that answers each line with a line of JSON."""

    def __init__(self, process):
        self.process = process

    def tell(self, *words):
        print(*words, file=self.process.stdin)

    def hear(self):
        line = self.process.stdout.readline()
        assert line, f"the program ended with status {self.process.wait()}"
        return json.loads(line)

    def ask(self, *words):
        self.tell(*words)
        return self.hear()
