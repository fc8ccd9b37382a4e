"""Which plugins there are, which one owns a device, the scopes that steer that, and a vendor's `Runtime`."""
