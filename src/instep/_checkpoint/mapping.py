"""Maps a checkpoint's file into memory, so that `load` never holds the whole file beside the state that it restores.

The content's tensors are then views of the file. Only `load`'s own code may see them: whatever goes to a thing, or to
the script, is `copied` first.
"""

from __future__ import annotations

import copy
import mmap
import weakref
from typing import Any, BinaryIO

import torch
from torch import Tensor

from instep._tensors.pytree import tree_leaves

_mappings: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()  # each lasts as long as a tensor views it


def map_file(file: BinaryIO) -> mmap.mmap | None:
    """Return a private mapping of the file, or None if its mount has none to offer."""
    try:
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    except OSError:
        return None
    _mappings.add(mapping)
    return mapping


def release_pages() -> None:
    """Take the pages that have been read out of this process's resident memory. Another read brings them back."""
    for mapping in _mappings:
        try:
            mapping.madvise(mmap.MADV_DONTNEED)
        except OSError:  # the process has locked its memory
            return


def copied(tree: Any) -> Any:
    """Return a tree that shares no memory with a mapped file. Tensors that share memory with each other still do."""
    if not _mappings:
        return tree
    memo: dict[int, Any] = {}
    for leaf in tree_leaves(tree):
        if isinstance(leaf, Tensor):
            if leaf.layout == torch.strided and not leaf.is_nested:
                copy.deepcopy(leaf, memo)
            else:  # `deepcopy` fails on most of these
                memo[id(leaf)] = leaf.detach().clone().requires_grad_(leaf.requires_grad)
            release_pages()
    return copy.deepcopy(tree, memo)
