"""What was written against the first release's verbs works unchanged."""

import pickle

from rdmacm_core.verbs import Completion, Opcode, SendRequest, SolicitedRequest, WcOpcode, WcStatus


def test_requests_and_completions_are_still_tuples_of_eleven():
    plain = Completion(1, WcStatus.SUCCESS, WcOpcode.RECV)
    invalidating = pickle.loads(pickle.dumps(plain.with_invalidated_rkey(9)))
    assert (plain.invalidated_rkey, invalidating.invalidated_rkey) == (None, 9)
    assert tuple(invalidating) == tuple(plain) and len(plain) == 11
    request = SolicitedRequest(Opcode.SEND)._replace(wr_id=3)
    assert request.solicited and not SendRequest(*request).solicited
    assert len(request) == 11
