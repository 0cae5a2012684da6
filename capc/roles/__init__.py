"""The querier, the answerer and the guardian."""
