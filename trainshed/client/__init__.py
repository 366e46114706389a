"""The `trainshed` command. The dispatcher never imports this package."""
