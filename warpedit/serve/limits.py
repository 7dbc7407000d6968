"""The server's stated limits; docs/server.md lists them."""

MAX_BODY_BYTES = 100 * 10**6
MAX_INPUTS = 1000  # photos or sentences in one request
MAX_PREDICTIONS = 256  # requests under way at once, and likewise below
MAX_CHANGES = 32
MAX_EXPORTS = 4
MAX_NEAREST = 100
