"""The core API, which the package exports. Each module binds the header of its name."""
