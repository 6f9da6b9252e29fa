"""`gradguard run` puts this folder on the path of the script's processes."""
