"""How long a rank waits before it looks into the matter."""

import logging

log = logging.getLogger("instep")

SLICE_S = 0.2  # a wait is cut into these, and so is open to Ctrl-C
PROBE_EVERY_S = 1.0
LOG_AFTER_S = 30.0
