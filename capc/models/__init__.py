"""Models as data: their graph, their file, importers and the fixed-point compiler."""
