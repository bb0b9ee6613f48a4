"""Modules that span ranks or devices."""
