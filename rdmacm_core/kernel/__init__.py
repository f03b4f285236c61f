"""The toolkit for backends on the host's librdmacm and libibverbs. Importing it loads neither."""

from rdmacm_core.kernel.id import KernelId
from rdmacm_core.kernel.sysfs import Port
from rdmacm_core.kernel.transport import KernelTransport

__all__ = ["KernelId", "KernelTransport", "Port"]
