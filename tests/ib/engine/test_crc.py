"""The CRCs that the CPU chooses, against the portable ones and those against zlib."""

import zlib

from rdmacm_ib.engine._native import lib
from tests.ib.engine.rig import noise

SAMPLES = [noise(size, size) for size in (*range(800), 1023, 4096, 4133)]


def test_the_icrc_is_zlibs_crc_on_either_path():
    for data in SAMPLES:
        start = zlib.crc32(data[:3])
        assert lib.ib_crc(lib.IB_ICRC, start, data, len(data)) == zlib.crc32(data, start)
        assert lib.ib_crc_portable(lib.IB_ICRC, start, data, len(data)) == zlib.crc32(data, start)


def test_the_vcrc_is_the_same_on_either_path():
    for data in SAMPLES:
        arguments = lib.IB_VCRC, len(data), data, len(data)
        assert lib.ib_crc(*arguments) == lib.ib_crc_portable(*arguments)
