"""The public functions. Each joins data, a task and the engine, and the command line wraps it."""
