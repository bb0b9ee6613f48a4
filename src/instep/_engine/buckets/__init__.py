"""Sends gradients on their way while backward still runs."""
