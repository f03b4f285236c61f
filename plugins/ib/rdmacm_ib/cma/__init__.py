"""Joins the IB CM and the engine to the core's contract, for soft IB and soft RoCE alike.

A transport makes one `CmAgent` for each `Adapter`, and subclasses `IbCmId` to say which agent
serves an address, and what the paths and multicast groups are.
"""

from rdmacm_ib.cm.codes import RejectReason
from rdmacm_ib.cm.ip_header import IpHeader
from rdmacm_ib.cm.routes import Hop, Refusal, Route
from rdmacm_ib.cma.agent import CmAgent, mtu_code
from rdmacm_ib.cma.id import IbCmId

__all__ = ["CmAgent", "Hop", "IbCmId", "IpHeader", "Refusal", "RejectReason", "Route", "mtu_code"]
