"""cumsum and cumprod."""
