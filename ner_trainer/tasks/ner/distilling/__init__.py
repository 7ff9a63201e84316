"""`--teacher`: a student learns from gold labels, and from what a larger model makes of unlabelled text."""
