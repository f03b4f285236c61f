"""asyncio's TLS layer, with a shutdown that ends cleanly wherever it does on TCP under either loop.

The class is private, but the public way to it is `start_tls`, and uvloop's takes no transport but
its own.
"""

import ssl
from asyncio.sslproto import SSLProtocol
from contextlib import suppress

_CATCH_UP = 0.05


class TlsProtocol(SSLProtocol):
    _sslobj: ssl.SSLObject
    _eof_received: bool

    def _start_shutdown(self) -> None:
        """After the peer's end, asyncio's waits for a paused protocol to read, though it closes."""
        super()._start_shutdown()
        if self._eof_received and self._transport:
            self._transport.close()

    def _do_shutdown(self) -> None:
        """Pass over data that we have closed on, as uvloop does. asyncio takes it for an error."""
        with suppress(ssl.SSLError):  # If it is more than a wish for bytes, it comes again below.
            while self._sslobj.read(self.max_size):
                pass
        self._control_ssl_reading()  # type: ignore[attr-defined]
        super()._do_shutdown()  # type: ignore[misc]

    def _check_shutdown_timeout(self) -> None:
        """A loop that was held up reads a socket before it runs timers, but our stream after."""
        self._loop.call_later(_CATCH_UP, super()._check_shutdown_timeout)  # type: ignore[misc]
