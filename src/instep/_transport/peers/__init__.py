"""Finding the other ranks, waiting for them, and learning why one does not come."""
