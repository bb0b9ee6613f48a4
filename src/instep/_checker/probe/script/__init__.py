"""Reads and follows the script itself, and adapts it to the check."""
