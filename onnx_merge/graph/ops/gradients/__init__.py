"""The former place of the tape."""
