"""Files, hubs and their shards, to records with TRL's column names."""
