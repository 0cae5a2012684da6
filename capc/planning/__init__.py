"""What a budget buys, before any round is asked."""
