"""The recipes of other trainers. Each dialect is one table, in a file of its own."""
