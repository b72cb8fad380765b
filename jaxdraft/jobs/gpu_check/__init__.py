"""`jaxdraft gpu-check`: parts that check and time this host's cards, each in a process of its own."""
