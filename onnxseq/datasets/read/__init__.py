"""From files and folders to chunks of rows."""
