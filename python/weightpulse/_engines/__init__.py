"""What the adapters for serving engines share."""
