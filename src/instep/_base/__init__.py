"""What every other package may use: errors, and the lines of the user's code."""
