"""Where torch calls into the engine: around backward passes, optimizer steps and gradient clipping."""
