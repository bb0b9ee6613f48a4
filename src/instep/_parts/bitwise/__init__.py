"""`Batches(bitwise=True)`: the parts are added up in one fixed tree, whichever ranks have run them."""
