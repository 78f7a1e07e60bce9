"""What the two ends of an interactive terminal agree on."""

import struct

TERMINAL_SIZE = struct.Struct(">HH")
"""The rows and columns that the client sends when its terminal has been resized."""
TERMINAL_WINDOW_BYTES = 32 * 1024
"""The output that each end holds. It is small, because all of it still has to be drawn after a Ctrl-C."""
