"""Speed and memory beside the peers, at the same answers."""
