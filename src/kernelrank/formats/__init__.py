"""Other tools' files, to and from core's records."""
