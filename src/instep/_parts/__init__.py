"""Runs the parts (microbatches) of a batch: `batch.backward` and `batch.map`."""
