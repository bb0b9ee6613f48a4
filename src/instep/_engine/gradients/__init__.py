"""The gradient sync: the ranks exchange headers, and average the gradients that the reduced header calls for."""
