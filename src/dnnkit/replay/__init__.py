"""Reading other tools' command lines and files as layers to profile."""
