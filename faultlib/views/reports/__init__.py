"""HTML reports: the diagnosis, and the executed notebooks."""
