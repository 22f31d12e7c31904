"""What the compiler and the runtime both stand on: errors, users' files, and machines."""
