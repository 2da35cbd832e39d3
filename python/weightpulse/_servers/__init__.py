"""What vLLM and SGLang share: the client, and the updater's parts in each process of a server."""
