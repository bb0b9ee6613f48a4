"""What every other package may use: errors, and the lines of the user's code."""

VERSION = "0.1.0"  # not from the package's metadata, which a checkout on PYTHONPATH lacks
