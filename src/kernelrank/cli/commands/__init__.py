"""One module a command. Heavy imports wait inside its run function, so that --help stays quick."""
