"""`Batches(bitwise=True)`: the parts' gradients are added up in one fixed order, whichever ranks have run them."""
