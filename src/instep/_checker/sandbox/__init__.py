"""A private view of the file system, in which a script sees its own writes and no file outside changes."""
