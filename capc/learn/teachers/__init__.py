"""An answerer's teachers: trained on its shards, or imported."""
