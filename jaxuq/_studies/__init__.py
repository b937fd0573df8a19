"""The experiments behind the docs' figures. Run them through the `jaxuq` command."""
