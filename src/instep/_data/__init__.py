"""Gives each rank its data, and keeps its place in it."""
