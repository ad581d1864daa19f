"""`install` puts this folder on the path, for spawned processes to find."""
