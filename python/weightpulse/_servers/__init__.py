"""Both ends of a server's update: the client, and the agent in each of the engine's workers."""
