"""Ways to run a round on this machine: secure, in plaintext, or on CrypTen."""
