"""Making a party's folder and keys, and the consortium file."""
