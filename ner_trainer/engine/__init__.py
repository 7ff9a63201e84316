"""Training on any number of processes. It knows no task. Start reading at loop.py, then step.py."""
