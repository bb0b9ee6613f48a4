"""Buffers in a loop over a batch's parts.

Each part starts from the batch's buffers. Its changes are noted and undone, and all parts' are applied in the parts'
order when the loop ends. So nothing depends on which rank ran which part.
"""
