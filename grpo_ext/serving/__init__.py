"""The `chat` and `export` commands, which serve a trained model or write it to a directory, the Hub or a Space."""
