"""The folder that the command puts on PYTHONPATH. It must hold nothing but `sitecustomize`."""
