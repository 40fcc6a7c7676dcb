"""The objects that the public functions return, and their printouts."""
