"""What the querier asks: real cases from its pool, or made-up probes."""
