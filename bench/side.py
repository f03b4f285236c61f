"""One process of a measurement: side.py MODULE serve|run ARGUMENT_JSON JOBS [CORE]."""

import importlib
import json
import os
import sys

if __name__ == "__main__":
    module, role, argument, wanted, *core = sys.argv[1:]
    if core:
        os.sched_setaffinity(0, {int(core[0])})
    getattr(importlib.import_module(module), role)(json.loads(argument), wanted.split(","))
