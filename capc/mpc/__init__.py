"""Secret sharing, oblivious transfer and garbling. Knows a Channel, not gRPC."""
