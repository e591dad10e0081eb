"""The async client, and a thin blocking one over it."""
