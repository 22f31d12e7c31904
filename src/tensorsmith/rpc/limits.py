"""How much a peer may send, and how long it may take. docs/reference/rpc.md states these."""

GREETING_BYTES = 1024
KEY_CHARACTERS = 200
PACKET_BYTES = 16 << 30
# What a packet holds apart from the file or tensor that ends it, which is streamed.
INLINE_BYTES = 1 << 20
VALUES = 4096
AXES = 64
HANDLES = 1 << 16
REPEATS = 1 << 20
TRACKER_REQUEST_BYTES = 64 << 10
# Replies can hold a library's description, or the summary of a whole farm.
REPLY_BYTES = 64 << 20

SESSIONS = 16
ARRIVALS = 64
CONNECTIONS = 4096
OFFERS = 1024

# Once a message has begun, each `PROGRESS_BYTES` of it must come within `STALL_SECONDS`.
STALL_SECONDS = 10.0
PROGRESS_BYTES = 16 << 10
CONNECT_SECONDS = 10.0
REPLY_SECONDS = 600.0
SESSION_SECONDS = 3600.0
PAIRING_SECONDS = 600.0
# Devices wait for clients this long before they dial again. TCP notices a dead one much sooner.
IDLE_SECONDS = 86400.0
