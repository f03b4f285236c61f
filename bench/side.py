"""One process of a measurement: side.py MODULE serve|run ARGUMENT_JSON."""

import importlib
import json
import sys

if __name__ == "__main__":
    module, role, argument = sys.argv[1:]
    getattr(importlib.import_module(module), role)(json.loads(argument))
