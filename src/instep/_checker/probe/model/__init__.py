"""Watches the script's models and their wrappers."""
