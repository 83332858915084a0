"""The command line. A command parses its flags, calls the library and prints."""
