"""Label propagation by similarity, its interactive review, the label log and the export."""
