"""The Serve application, its wire protocols, and the command line."""
