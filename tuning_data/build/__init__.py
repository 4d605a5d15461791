"""Running the steps: which process encodes which shard, and when stored results still hold."""
