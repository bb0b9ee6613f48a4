"""Every use of torch's private API, each with its reason, and the helpers for RNGs, device events and timing.

`requirements` refuses a torch that lacks what the engine needs, and `probes` one that behaves differently.
"""
