"""Work on plain tensors, with no model and no other rank."""
