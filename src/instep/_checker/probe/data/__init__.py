"""Watches the script's loaders and samplers."""
