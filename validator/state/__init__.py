"""What is kept in the state folder. `status` reads it, so it is quick to import."""
