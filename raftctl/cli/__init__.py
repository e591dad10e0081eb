"""The command line. One module per noun: it parses, calls the public client, and prints."""
