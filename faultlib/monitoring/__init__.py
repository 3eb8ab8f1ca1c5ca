"""Many recordings over time: indicators, quality checks, change detection and surveys."""
