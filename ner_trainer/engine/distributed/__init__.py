"""From a launcher's environment to a process group, and how its ranks talk."""
