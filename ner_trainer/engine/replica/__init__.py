"""One rank's model, gradients and optimizer, under each sharding."""
