"""The model as pure functions of arrays: losses, penalties, features and the cost."""
