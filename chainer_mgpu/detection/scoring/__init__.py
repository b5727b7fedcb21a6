"""A detector's scores, and the report that shows them."""
