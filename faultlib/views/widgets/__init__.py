"""Live figures with controls, for JupyterLab."""
