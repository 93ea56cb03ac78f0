"""Plain data and protocols that the other layers share."""
