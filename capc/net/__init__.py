"""Identities, mutual TLS and gRPC streams."""
