"""Watches the script's backward passes, collectives and steps."""
