"""What the texts in a column mean: numbers, categories, labels and ids."""
