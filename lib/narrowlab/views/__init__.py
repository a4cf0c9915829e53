"""From a result to tables, charts and one HTML file. Nothing here imports torch."""
