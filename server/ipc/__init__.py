"""What the processes say to each other, and over which sockets. Imports no torch."""
