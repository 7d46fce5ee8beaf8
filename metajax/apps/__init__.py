"""What a user runs: the command line, the classifier, the demo, plots and the papers' scripts."""
