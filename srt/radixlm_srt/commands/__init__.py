"""The `radixlm` command and its subcommands."""
