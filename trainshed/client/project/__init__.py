"""Starting a project: its first job file, and its image."""
