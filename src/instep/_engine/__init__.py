"""Keeps the replicas of models equal. docs/architecture.md explains how the parts fit."""
