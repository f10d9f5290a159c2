"""One request, from the application's messages to the recorded call."""
