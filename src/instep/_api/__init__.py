"""The public functions: their argument checks, and their calls into the packages below."""
