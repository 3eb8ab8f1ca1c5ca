"""Plain plotly figures."""
