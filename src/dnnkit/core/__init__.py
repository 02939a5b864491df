"""Arrays, types, geometry, settings and errors: what every other layer speaks in."""
