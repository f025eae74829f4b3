"""One function per command, joining the stages."""
