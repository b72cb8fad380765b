"""The `jaxdraft` command."""
