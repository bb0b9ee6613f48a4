"""The work of one process group: its meetings, and the tensors that move after them."""
