"""The backend of `--target-python`. `protocol` and `model` run in that Python, and the rest in jaxdraft's."""
