"""The public collectives, which gather, add up and average the user's own values over the ranks."""
