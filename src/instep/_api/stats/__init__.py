"""Tells where each rank's time went."""
