from tests.kernel.fakes import adapter, host, standin
from tests.kernel.gpus import dmabuf, gpu

__all__ = ["adapter", "dmabuf", "gpu", "host", "standin"]
