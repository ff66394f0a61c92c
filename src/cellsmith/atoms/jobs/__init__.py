"""Jobs from files to files, which resume, and which ranks share."""
