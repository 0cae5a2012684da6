"""A simulation's result for people: the terminal's summary, the HTML page, and the files."""
