"""From a file to a `Table` of texts, one module for each format."""
