"""What clients, runners and managers say to a gateway, and how."""
