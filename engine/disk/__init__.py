"""The prefix cache on disk: a third tier, under the keys of the other two."""
