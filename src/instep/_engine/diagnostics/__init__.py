"""Checks for common mistakes. They are rare, so a header only says whether any rank has something to compare."""
