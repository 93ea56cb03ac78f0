"""What the server reports about itself: info, loads, metrics and KV events."""
