"""A model card: one page for an ethics board, on what a saved model learned from and how it does."""
