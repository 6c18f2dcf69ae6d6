"""The three.js viewer: its page, the data that it loads, and its server."""
