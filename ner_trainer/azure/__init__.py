"""Azure ML: VM sizes, generated jobs, local rehearsal and submission."""
