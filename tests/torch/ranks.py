"""Ranks that run the functions of the modules beside this. torch loads once, and they fork from it.

A job is the name of a function in jobs.py, or one such as "features.profiled".
"""

import importlib
import multiprocessing
import os
import traceback
from datetime import timedelta

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    [f"tests.torch.{name}" for name in ("jobs", "features", "reference")]
)


class Ranks:
    def __init__(self, size, folder, timeout=100, **variables):
        variables = {"GLOO_SOCKET_IFNAME": "lo", "RDMACM_INTERFACE": "lo", **variables}
        self._size, self._settings = size, (timeout, variables)
        self.start(folder)

    def start(self, folder):
        self._pipes, self.processes = [], []
        for rank in range(self._size):
            ours, theirs = _context.Pipe()
            arguments = (theirs, rank, self._size, f"file://{folder}/store", *self._settings)
            self.processes.append(_context.Process(target=_serve, args=arguments, daemon=True))
            self.processes[-1].start()
            self._pipes.append(ours)
            theirs.close()

    def run(self, job, *arguments):
        """What each rank returned, or "died". If a rank raises, the test fails."""
        for pipe in self._pipes:
            pipe.send((job, arguments))
        results = {}
        while waiting := [pipe for pipe in self._pipes if pipe not in results]:
            for pipe in multiprocessing.connection.wait(waiting):
                try:
                    failure, results[pipe] = pipe.recv()
                except (EOFError, ConnectionResetError):
                    failure, results[pipe] = None, "died"
                if failure:
                    self.close()
                    raise AssertionError(f"rank {self._pipes.index(pipe)}: {failure}")
        return [results[pipe] for pipe in self._pipes]

    def check(self, job, *arguments):
        assert self.run(job, *arguments) == [None] * len(self._pipes)

    def close(self):
        for process in self.processes:
            process.kill()
            process.join()
        self.processes = []


def _serve(pipe, rank, size, store, timeout, variables):
    os.environ.update({name: value.format(rank=rank) for name, value in variables.items()})
    jobs = importlib.import_module("tests.torch.jobs")
    jobs.torch.set_num_threads(1)
    while True:
        job, arguments = pipe.recv()
        try:
            if not jobs.dist.is_initialized():
                jobs.dist.init_process_group("rdmacm", store, timedelta(seconds=100), size, rank)
                jobs.dist.group.WORLD.set_timeout(timedelta(seconds=timeout))
            module, _, name = job.rpartition(".")
            function = getattr(importlib.import_module(f"tests.torch.{module or 'jobs'}"), name)
            pipe.send((None, function(rank, size, *arguments)))
        except Exception:
            pipe.send((traceback.format_exc(), None))
