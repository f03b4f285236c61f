"""Why a client's connection does not use an adapter of its host."""

from collections.abc import Sequence

from rdmacm_core.endpoint.connecting.attempt import Attempt
from rdmacm_core.endpoint.connecting.paths import paths_to, setbacks, why_pinned
from rdmacm_core.endpoint.suggestions import Suggestion
from rdmacm_core.transport.nics import Nic


def why_client_left_idle(
    winner: Attempt,
    attempts: Sequence[Attempt],
    suggested: Sequence[Suggestion],
    nics: Sequence[Nic],
) -> str:
    config, device, peer = winner.config, nics[0].device, winner.path.address
    for attempt in reversed(attempts):
        if attempt.device == device and not attempt.was_passed_over:
            outcome = f"failed: {attempt.error}" if attempt.error else "did not answer in time"
            return f"{attempt} {outcome}"
    if pinned := why_pinned(config):
        return f"it does not lead to {peer.host}, and {pinned}"
    addresses = [each.address for each in suggested if each.backend == "kernel"]
    if not addresses:
        return f"it does not lead to {peer.host}, and the listener has suggested no adapter"
    for path in paths_to(config, addresses, "kernel"):
        if path.nic and path.nic.device == device:
            lately = setbacks.has(device, path.address, peer.host)
            return f"its path to {path.address} " + (
                "failed lately" if lately else "was not tried, after others had failed"
            )
    return f"it reaches none of the listener's {', '.join(map(str, addresses[:4]))}"
