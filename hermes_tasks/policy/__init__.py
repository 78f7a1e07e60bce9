"""What a call may do."""
