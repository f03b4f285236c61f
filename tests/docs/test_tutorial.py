"""Follows the tutorial: saves its files, types its commands, and compares what they print."""

import os
import re
import select
import shlex
import signal
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.support.targets import own_loopback

PAGE = (Path(__file__).parents[2] / "docs/using/tutorial.md").read_text()
CHAPTERS = [chapter for chapter in PAGE.split("\n## ") if "```" in chapter]


def start(command, folder):
    variables, _, script = command.partition("python ")
    return subprocess.Popen(
        [sys.executable, "-u", "-W", "error", script],
        cwd=folder,
        env=os.environ | dict(each.split("=") for each in shlex.split(variables)),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


@pytest.mark.parametrize("chapter", CHAPTERS, ids=lambda chapter: chapter.partition("\n")[0])
def test_chapter_prints_what_it_shows(chapter, tmp_path):
    chapter = chapter.replace("127.0.0.1", own_loopback())
    files = re.findall(r"```(?:python|toml)\n# (\S+)\n(.*?)```", chapter, re.DOTALL)
    for name, text in files:
        (tmp_path / name).write_text(text)
    (serve, served), *clients = re.findall(r"^\$ (.*)\n((?:[^$`].*\n)*)", chapter, re.MULTILINE)
    scripts = {command.split()[-1] for command, _ in [(serve, served), *clients]}
    assert scripts == {name for name, _ in files if name.endswith(".py")}
    assert len(files) == len(re.findall(r"```(?:python|toml)", chapter))

    with ExitStack() as stack:
        server = stack.enter_context(start(serve, tmp_path))
        stack.callback(server.kill)
        assert select.select([server.stdout], [], [], 60)[0]
        first_line = server.stdout.readline()
        for command, shown in clients:
            client = stack.enter_context(start(command, tmp_path))
            stack.callback(client.kill)
            assert (client.stdout.read(), client.wait()) == (shown, 0)
        if "Ctrl-C" in chapter:
            server.send_signal(signal.SIGINT)
        assert (first_line + server.stdout.read(), server.wait()) == (served, 0)
