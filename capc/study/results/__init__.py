"""A finished study's statistics, tables, figures and files."""
