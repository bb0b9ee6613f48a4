"""`instep check`. A probe in each rank writes a journal of what it observes, and the command compares the journals."""
