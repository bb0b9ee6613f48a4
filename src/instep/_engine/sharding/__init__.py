"""Spreads an optimizer's state and work over the ranks."""
