"""The `jaxuq` command. Each module here is a subcommand, or shared by several."""
