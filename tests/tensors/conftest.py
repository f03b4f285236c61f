from tests.support.agents import agents  # noqa: F401
