"""HTTP itself: connections, access control, reading request bodies and sending replies."""
