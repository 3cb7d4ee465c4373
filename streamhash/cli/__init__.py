"""The `streamhash` command: arguments in, text out."""
