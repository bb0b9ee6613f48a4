"""Keeps a check from costing the user a file. Three rules do that:

- No file that the script did not make is written to. The script gets a new file, or a copy.
- Before the script takes a name from a file, that file gets another name, in the check's store.
- The undo only renames. What stands in its way goes into the store, and stays there.
"""
