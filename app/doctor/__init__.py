"""`nybble doctor`. Whatever may crash or hang runs in a child process, so that there always is a report."""
