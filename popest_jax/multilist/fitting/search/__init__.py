"""Maximum likelihood under a given model, or under one that a search chooses."""
