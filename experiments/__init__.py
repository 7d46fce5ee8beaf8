"""A script for each paper, and the results that its runs recorded. It is installed as `metajax_papers`."""
