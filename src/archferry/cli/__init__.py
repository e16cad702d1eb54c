"""The command line: one thin module per command, with heavy imports inside the command."""
