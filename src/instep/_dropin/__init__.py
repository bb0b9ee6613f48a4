"""Adapters that let code written for stock DDP run on the engine."""
