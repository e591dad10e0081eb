"""`make mutations` takes each safety fix out of a copy of the source, and requires the test named for it to fail."""
