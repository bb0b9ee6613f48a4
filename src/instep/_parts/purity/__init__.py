"""Checks that the function of a part is pure, and that it returns a mean over samples.

On a few passes, a dispatch mode marks the memory that depends on a part's data. A result that carries another part's
mark is an error, since which parts a rank has run before depends on the number of ranks.
"""
