"""Saves a run to one file, and resumes it."""
