"""Every use of torch's private API, each with its reason. `requirements` lists what must exist."""
