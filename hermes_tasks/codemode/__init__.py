"""The program runners."""
