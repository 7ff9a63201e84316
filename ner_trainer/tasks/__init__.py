"""What a model learns, behind the engine's `Task` protocol."""
