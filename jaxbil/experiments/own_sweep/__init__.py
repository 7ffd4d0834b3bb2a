"""The plain report on a sweep of the user's own task. The task is theirs, so this has no config and no study."""
