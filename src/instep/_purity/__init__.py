"""Checks that the function of a part is pure, and that it returns a mean over samples.

On a few passes, a dispatch mode marks the memory that depends on a part's data. A result that carries another part's
mark is an error, since which parts a rank has run before depends on the number of ranks.
"""

from instep._purity.check import PassCheck
from instep._purity.compiled import watch_compiled_graphs
from instep._purity.denominators import Denominators
from instep._purity.naming import tensors_in
from instep._purity.schedule import is_due

__all__ = ["Denominators", "PassCheck", "is_due", "tensors_in", "watch_compiled_graphs"]
