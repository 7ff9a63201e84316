"""Running a model on one device, as training and prediction both do."""
