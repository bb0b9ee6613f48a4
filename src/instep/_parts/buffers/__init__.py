"""Buffers in a loop over a batch's parts.

Each part starts from the buffers that the batch found. Its updates are set aside and undone, and all parts' updates
are applied in the parts' order when the loop ends. So nothing depends on which rank ran which part.
"""
