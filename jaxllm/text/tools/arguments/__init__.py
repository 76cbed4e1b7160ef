"""The ways in which a call's arguments are written. A client always gets them as JSON."""
