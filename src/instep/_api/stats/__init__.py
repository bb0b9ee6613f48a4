"""`stats`, which reports where each rank's time went."""
