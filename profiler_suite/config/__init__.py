"""Reading a YAML file and command-line overrides into a checked `Config`."""
