"""Observes the script's own control flow, files and devices, and adapts it to run on the CPU."""
