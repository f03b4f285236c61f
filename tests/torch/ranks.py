"""Ranks that run the functions of tests/torch/jobs.py. torch loads once, and they fork from it."""

import importlib
import multiprocessing
import os
import traceback
from datetime import timedelta

_JOBS = "tests.torch.jobs"
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload([_JOBS])


class Ranks:
    def __init__(self, size, folder, timeout=100, **variables):
        self._pipes, self.processes = [], []
        variables = {"GLOO_SOCKET_IFNAME": "lo", "RDMACM_INTERFACE": "lo", **variables}
        for rank in range(size):
            ours, theirs = _context.Pipe()
            arguments = (theirs, rank, size, f"file://{folder}/store", timeout, variables)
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
                except EOFError:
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
    os.environ.update(variables)
    jobs = importlib.import_module(_JOBS)
    jobs.torch.set_num_threads(1)
    while True:
        job, arguments = pipe.recv()
        try:
            if not jobs.dist.is_initialized():
                jobs.dist.init_process_group("rdmacm", store, timedelta(seconds=100), size, rank)
                jobs.dist.group.WORLD.set_timeout(timedelta(seconds=timeout))
            pipe.send((None, getattr(jobs, job)(rank, size, *arguments)))
        except Exception:
            pipe.send((traceback.format_exc(), None))
