"""Azure ML: write jobs and endpoints, rehearse them on this machine, and submit them."""
