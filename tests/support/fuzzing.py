"""Settings for property tests of parsers: seeded and quick, unless `make fuzz` asks for more."""

import os

from hypothesis import HealthCheck, settings

parser_settings = settings(
    derandomize="FUZZ_EXAMPLES" not in os.environ,
    max_examples=int(os.environ.get("FUZZ_EXAMPLES", 200)),
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
