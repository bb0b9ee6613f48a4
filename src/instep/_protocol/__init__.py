"""What the ranks say to each other, and what they conclude. Pure functions of plain values: no torch, no I/O."""
