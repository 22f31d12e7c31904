"""Run, time and tune libraries on other machines, over TVM's wire protocol."""

from tensorsmith.rpc.client.connect import connect, connect_tracker
from tensorsmith.rpc.client.remote_session import Session
from tensorsmith.rpc.client.tracker_client import Tracker

__all__ = ["Session", "Tracker", "connect", "connect_tracker"]
