"""capc's own student, which weighs the teachers' noisy votes as evidence about its weights."""
