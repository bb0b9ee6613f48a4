"""Joins and averages the user's own values over the ranks."""
