"""The `nybble` command. torch is imported inside each command, so that help and typing errors are instant."""
