"""A replica inside the user's own process, with no daemon."""
