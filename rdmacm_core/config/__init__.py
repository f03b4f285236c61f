"""An endpoint's settings, from keywords, URLs, files and the environment."""

from rdmacm_core.config.files import load_config
from rdmacm_core.config.model import EndpointConfig
from rdmacm_core.config.resolving import resolve

__all__ = ["EndpointConfig", "load_config", "resolve"]
