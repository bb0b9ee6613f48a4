"""Loads each rank's data, and keeps the position from which a run resumes: `Batches` and `DistributedSampler`."""
