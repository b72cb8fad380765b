"""`jaxdraft gpu-check`."""
