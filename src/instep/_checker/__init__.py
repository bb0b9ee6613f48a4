"""`instep check`. A probe in each rank writes a journal, and the command compares the journals."""
